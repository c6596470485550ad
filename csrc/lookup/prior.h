// The phrase prior: how often each token follows the last 1 to 8 tokens in a fixed text.
//
// The text's places are sorted by the tokens before them, read backwards, so the places that share a context form a
// range, and a longer context narrows it. Small ranges are counted on the spot; large ones are counted beforehand.
#pragma once

#include <array>
#include <stdexcept>
#include <unordered_map>

#include "text.h"

namespace outrider::lookup {

class Prior {
  public:
    static constexpr int kOrders = 8, kListed = 10;

    // What follows one context.
    struct Followers {
        int total = 0, distinct = 0;
        const Token* sorted = nullptr;  // all `total` of them
        const Token* listed = nullptr;  // the commonest, in order
        int num_listed = 0;

        int count(Token token) const {
            const auto [first, last] = std::equal_range(sorted, sorted + total, token);
            return last - first;
        }
    };

    // Indexed by order - 1. It points into itself, so it is filled in place.
    struct Answer {
        int longest = 0;
        std::array<Followers, kOrders> orders;
        Token small[kOrders][2][32];
    };

    static std::vector<int> sort_places(const Tokens& tokens) {
        struct Keyed {
            std::uint64_t key;  // the last two tokens, which settle most comparisons without a cache miss
            int at;
        };
        std::vector<Keyed> keyed;
        for (int at = 1; at < static_cast<int>(tokens.size()); ++at) {
            const Context context{tokens.data() + at, at};
            if (tokens[at] != kBreak && context.back(1) != kBreak)
                keyed.push_back({std::uint64_t(context.back(1)) << 32 | std::uint32_t(context.back(2) + 1), at});
        }
        std::sort(keyed.begin(), keyed.end(), [&](const Keyed& a, const Keyed& b) {
            if (a.key != b.key) return a.key < b.key;
            const Context left{tokens.data() + a.at, a.at}, right{tokens.data() + b.at, b.at};
            for (int distance = 3; distance <= kOrders; ++distance) {
                if (left.back(distance) != right.back(distance)) return left.back(distance) < right.back(distance);
            }
            return a.at < b.at;
        });
        std::vector<int> places(keyed.size());
        std::transform(keyed.begin(), keyed.end(), places.begin(), [](const Keyed& entry) { return entry.at; });
        return places;
    }

    Prior(Tokens tokens, std::vector<int> places, int vocab_size)
        : tokens_(std::move(tokens)), places_(std::move(places)), starts_(vocab_size + 1), counts_(vocab_size) {
        for (const Token token : tokens_) {
            if (token < kBreak || token >= vocab_size) throw std::invalid_argument("a token is out of range");
            if (token != kBreak) ++counts_[token];
        }
        Token previous = 0;
        for (const int at : places_) {
            if (at < 1 || at >= size() || tokens_[at] == kBreak || tokens_[at - 1] < previous)
                throw std::invalid_argument("the places are not those of these tokens");
            ++starts_[(previous = tokens_[at - 1]) + 1];
        }
        for (Token token = 0; token < vocab_size; ++token) {
            starts_[token + 1] += starts_[token];
            count_ahead(1, starts_[token], starts_[token + 1]);
        }
    }

    int size() const { return tokens_.size(); }
    const std::vector<int>& counts() const { return counts_; }
    float frequency(Token token) const { return ((knows(token) ? counts_[token] : 0) + 0.5f) / (size() + 1); }

    void find(Context context, Answer& answer) const {
        answer.longest = 0;
        if (!knows(context.back(1))) return;
        int first = starts_[context.back(1)], last = starts_[context.back(1) + 1];
        for (int order = 1; first < last; ++order) {
            Followers& followers = answer.orders[answer.longest++];
            if (last - first <= kSmall) {
                Token* sorted = answer.small[order - 1][0];
                followers = tally(first, last, sorted, answer.small[order - 1][1]);
            } else if (const auto found = counted_.find(key(order, first)); found != counted_.end()) {
                followers = found->second.followers;
            } else {
                followers = {};  // only places that were sorted wrongly lead here
            }
            const Token wanted = context.back(order + 1);
            if (order == kOrders || wanted == kBreak) return;
            first = first_above(order + 1, first, last, wanted - 1);
            last = first_above(order + 1, first, last, wanted);
        }
    }

  private:
    static constexpr int kSmall = 32;

    struct Counted {
        Tokens storage;
        Followers followers;
    };

    static std::uint64_t key(int order, int first) { return std::uint64_t(first) * kOrders + order - 1; }
    bool knows(Token token) const { return token >= 0 && token < static_cast<Token>(counts_.size()); }
    Token back(int at, int distance) const { return at >= distance ? tokens_[at - distance] : kBreak; }

    int first_above(int distance, int first, int last, Token token) const {
        const auto begin = places_.begin();
        return std::partition_point(begin + first, begin + last, [&](int at) { return back(at, distance) <= token; }) -
               begin;
    }

    Followers tally(int first, int last, Token* sorted, Token* listed) const {
        Followers followers{last - first, 0, sorted, listed, 0};
        for (int i = first; i < last; ++i) sorted[i - first] = tokens_[places_[i]];
        std::sort(sorted, sorted + followers.total);
        int counts[kListed + 1];
        for (int start = 0, end = 0; start < followers.total; start = end, ++followers.distinct) {
            while (end < followers.total && sorted[end] == sorted[start]) ++end;
            int place = followers.num_listed;
            for (; place > 0 && counts[place - 1] < end - start; --place)
                counts[place] = counts[place - 1], listed[place] = listed[place - 1];
            counts[place] = end - start, listed[place] = sorted[start];
            followers.num_listed = std::min(followers.num_listed + 1, kListed);
        }
        return followers;
    }

    void count_ahead(int order, int first, int last) {
        if (last - first <= kSmall) return;
        Counted& counted = counted_[key(order, first)];
        counted.storage.resize(last - first + kListed + 1);
        counted.followers = tally(first, last, counted.storage.data(), counted.storage.data() + (last - first));
        for (int end; order < kOrders && first < last; first = end) {
            end = std::max(first + 1, first_above(order + 1, first, last, back(places_[first], order + 1)));
            count_ahead(order + 1, first, end);
        }
    }

    Tokens tokens_;
    std::vector<int> places_, starts_, counts_;
    std::unordered_map<std::uint64_t, Counted> counted_;
};

}  // namespace outrider::lookup
