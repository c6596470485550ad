// Finds where the end of a context occurred before. A search reads a bounded number of places, newest first.
#pragma once

#include <array>
#include <utility>

#include "text.h"

namespace outrider::lookup {

struct Match {
    int at;  // the place of the token that followed
    int length;
    Token token;
};

class MatchIndex {
  public:
    const Tokens& tokens() const { return tokens_; }
    int size() const { return tokens_.size(); }
    Context before(int at) const { return {tokens_.data() + at, at}; }

    // Starts a document, which only searches with the same salt can find.
    void begin(std::uint64_t salt) {
        if (size()) append(kBreak);
        documents_.push_back({size(), salt});
    }

    void append(Token token) {
        tokens_.push_back(token);
        if (tokens_.size() <= chains_[0].newest.size()) return link(size() - 1);
        for (Chains& chains : chains_) {
            chains.newest.assign(std::max<std::size_t>(256, 4 * chains.newest.size()), -1);
            chains.older.resize(chains.newest.size());
        }
        for (int at = 0; at < size(); ++at) link(at);
    }

    // Visits each match of at least `shortest` tokens once, its length counted up to `longest`.
    template <class Visit>
    void find(Context context, std::uint64_t salt, int shortest, int longest, Visit visit) const {
        int too_long = longest + 1;
        for (int level = kLevels - 1; level >= 0 && too_long > shortest && size(); --level) {
            const int order = kOrders[level];
            if (order > std::min(longest, context.size)) continue;
            const Chains& chains = chains_[level];
            int at = chains.newest[context.hash(order, salt) & (chains.newest.size() - 1)];
            for (int left = kPlaces; at >= 0 && left > 0; at = chains.older[at], --left) {
                const int length = context.common_length(before(at), longest);
                if (length >= std::max(order, shortest) && length < too_long && salt_at(at) == salt)
                    visit(Match{at, length, tokens_[at]});
            }
            too_long = order;
        }
    }

  private:
    // A frequent token fills its chain with short matches, so longer ones have chains of their own.
    static constexpr int kLevels = 4, kOrders[kLevels] = {1, 2, 4, 12}, kPlaces = 24;

    struct Chains {
        std::vector<int> newest, older;
    };
    struct Document {
        int start;
        std::uint64_t salt;
    };

    std::uint64_t salt_at(int at) const {
        const auto after = std::partition_point(documents_.begin(), documents_.end(),
                                                [&](const Document& document) { return document.start <= at; });
        return after == documents_.begin() ? 0 : after[-1].salt;
    }

    void link(int at) {
        if (tokens_[at] == kBreak) return;
        const std::uint64_t salt = salt_at(at);
        for (int level = 0; level < kLevels && kOrders[level] <= at; ++level) {
            Chains& chains = chains_[level];
            int& newest = chains.newest[before(at).hash(kOrders[level], salt) & (chains.newest.size() - 1)];
            chains.older[at] = newest;
            newest = at;
        }
    }

    Tokens tokens_;
    std::vector<Document> documents_;
    std::array<Chains, kLevels> chains_;
};

// The text of finished requests, in two halves: when the newer one is full, the older one is dropped.
class Corpus {
  public:
    explicit Corpus(int capacity) : half_(capacity / 2) {}

    int size() const { return newer_.size() + older_.size(); }

    void add(const Tokens& tokens, std::uint64_t salt) {
        const int count = std::min<int>(tokens.size(), half_ - 1);
        if (count < 2) return;
        if (newer_.size() + 1 + count > half_) older_ = std::exchange(newer_, {});
        newer_.begin(salt);
        std::for_each(tokens.end() - count, tokens.end(), [&](Token token) { newer_.append(token); });
    }

    template <class Visit>
    void find(Context context, std::uint64_t salt, int longest, Visit visit) const {
        newer_.find(context, salt, 1, longest, visit);
        older_.find(context, salt, 1, longest, visit);
    }

  private:
    int half_;
    MatchIndex newer_, older_;
};

}  // namespace outrider::lookup
