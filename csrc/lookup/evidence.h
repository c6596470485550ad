// Asks every source what follows a context, and writes down its answers as features.
#pragma once

#include "../noise.h"
#include "features.h"
#include "prior.h"
#include "sequence.h"

namespace outrider::lookup {
namespace {

struct Sources {
    const Prior* prior;  // null until it is indexed
    const Corpus& corpus;
    const Recycled& recycled;
};

class Evidence {
  public:
    Evidence(const Sources& sources, const Sequence& sequence, Context context, int depth, Candidates& out)
        : sources_(sources), sequence_(sequence), context_(context), depth_(depth), out_(out) {}

    void gather(const Cursor& cursor) {
        out_.clear();
        add_prediction(cursor);
        add_recycled();
        add_hints();
        if (sources_.prior) add_prior();
        add_own_matches();
        add_earlier_matches();
        // The rest describes every candidate, whichever source named it.
        if (sources_.prior) describe_by_prior();
        describe_by_hints();
        describe_uses();
        if (sequence_.temperature > 0) describe_luck();
        out_.shared(kFirstDraft) = depth_ == 1;
        out_.shared(kSecondDraft) = depth_ == 2;
        out_.shared(kCopying) = 2 * sequence_.copying;
        out_.shared(kBorrowing) = sequence_.borrowing;
        out_.shared(kAnswerLength) = amount(std::min(context_.size - sequence_.num_prompt_tokens, 128));
        out_.shared(kBias) = 1;
    }

  private:
    static constexpr int kLongestMatch = 32;

    static float amount(float count) { return count > 0 ? 0.4f * std::log(1 + count) : 0; }
    static float log_scale(float logprob) { return std::max(0.f, 2 + logprob / 8); }
    static float match_weight(int length) { return std::min(length, 6) * std::min(length, 6); }
    static void raise(float& feature, float value) { feature = std::max(feature, value); }

    void add_prediction(const Cursor& cursor) {
        const Token token = sequence_.prediction.expected(cursor);
        if (token == kBreak) return;
        auto& row = out_.add(token);
        row[kPredicted] = 1;
        row[kPredictedRun] = amount(std::min(cursor.run, 64));
        row[kPredictedTrust] = 2 * sequence_.trust;
        row[kPredictedStrayed] = amount(std::min(cursor.strayed, 64));
    }

    void add_recycled() {
        for (int k = 0; k < Recycled::kOrders; ++k) {
            const Recycled::Entry* entry = sources_.recycled.find(context_, k + 1, sequence_.salt);
            if (!entry) continue;
            out_.shared(kRecycledWeight + k) = 2 * amount(entry->weight);
            out_.shared(kRecycledHere + k) = entry->writer == sequence_.id;
            for (int rank = 0; rank < kTop && entry->prob(rank) > 0.002f; ++rank) {
                auto& row = out_.add(entry->tokens[rank]);
                row[kRecycledProb + k] = 2 * entry->prob(rank);
                row[kRecycledLogProb + k] = 1.75f + std::log(entry->prob(rank)) / 4;
            }
        }
    }

    const Hints::Level* hint(int level) const { return sequence_.hints.level(level, context_.size - depth_ + 1); }

    void add_hints() {
        for (const auto& [level, feature] : {std::pair{depth_, kHintProb}, std::pair{depth_ - 1, kRunnerUpProb}}) {
            if (!hint(level)) continue;
            for (const Guess& guess : hint(level)->guesses) {
                if (guess.prob > 0.002f) out_.add(guess.token)[feature] += 2 * guess.prob;
            }
        }
    }

    void describe_by_hints() {
        for (const auto& [level, feature] :
             {std::pair{depth_, kHintLogProb}, std::pair{depth_ - 1, kRunnerUpLogProb}, std::pair{0, kTopicLogProb}}) {
            const Hints::Level* row = hint(level);
            for (int i = 0; row && i < out_.size(); ++i) out_[i][feature] = log_scale(row->logprob(out_.token(i)));
        }
        if (const Hints::Level* level = hint(depth_)) {
            out_.shared(kHasHint) = 1;
            out_.shared(kHintWeight) = 1.5f + std::log(level->weight) / 4;
            out_.shared(kHintTopProb) = level->guesses.empty() ? 0 : level->guesses[0].prob;
        }
        if (const Hints::Level* level = hint(depth_ - 1)) {
            out_.shared(kHasRunnersUp) = 1;
            out_.shared(kLastProb) = std::exp(level->logprob(context_.back(1)));
        }
    }

    void add_prior() {
        sources_.prior->find(context_, phrases_);
        for (int k = 0; k < phrases_.longest; ++k) {
            const Prior::Followers& followers = phrases_.orders[k];
            for (int rank = 0; rank < followers.num_listed; ++rank) out_.add(followers.listed[rank]);
            if (k < 4) out_.shared(kPriorTotal + k) = amount(followers.total) / 2;
        }
        out_.shared(kPriorLongest) = phrases_.longest / 4.f;
        out_.shared(kLastFrequency) = log_scale(std::log(sources_.prior->frequency(context_.back(1))));
    }

    void describe_by_prior() {
        for (int i = 0; i < out_.size(); ++i) {
            auto& row = out_[i];
            float prob = sources_.prior->frequency(out_.token(i));
            row[kPriorFrequency] = log_scale(std::log(prob));
            for (int k = 0, count = 1; k < phrases_.longest && phrases_.orders[k].total; ++k) {
                const Prior::Followers& followers = phrases_.orders[k];
                if (count) count = followers.count(out_.token(i));
                const float unseen = (1.5f + k) * followers.distinct;  // Witten-Bell, with less faith in long contexts
                prob = (count + unseen * prob) / (followers.total + unseen);
                if (!count) continue;
                const float share = std::sqrt(static_cast<float>(count) / followers.total);
                if (k < 4) row[kPriorShare + k] = share;
                if (k + 1 == phrases_.longest) row[kPriorLongestShare] = share;
                row[kPriorLength] = (k + 1) / 4.f;
            }
            row[kPriorProb] = 2 * prob;
            row[kPriorLogProb] = 2 * log_scale(std::log(prob)) - 1;
            raise(out_.shared(kPriorTopProb), 2 * prob);
        }
    }

    void add_own_matches() {
        float total = 0;
        int count = 0, longest = 0;
        Match newest{-1, 0, kBreak};
        sequence_.index.find(context_, 0, 1, kLongestMatch, [&](const Match& match) {
            auto& row = out_.add(match.token);
            if (match.length > row[kOwnLength])
                row[kOwnLength] = match.length, row[kOwnInAnswer] = match.at >= sequence_.num_prompt_tokens;
            row[kOwnShare] += match_weight(match.length), total += match_weight(match.length);
            ++row[kOwnCount], ++count;
            longest = std::max(longest, match.length);
            if (match.at > newest.at) newest = match;
        });
        if (count) out_.add(newest.token)[kOwnIsNewest] = 1;
        for (int i = 0; count && i < out_.size(); ++i) {
            auto& row = out_[i];
            row[kOwnIsLongest] = row[kOwnLength] == longest;
            row[kOwnLength] = 2 * amount(row[kOwnLength]);
            row[kOwnShare] /= total;
            row[kOwnCount] = amount(row[kOwnCount]);
        }
        out_.shared(kOwnLongest) = 2 * amount(longest);
        out_.shared(kOwnTotal) = amount(count);
        if (longest >= 3) return;
        const Tokens& text = sequence_.index.tokens();
        sequence_.index.find(context_.without_last(1), 0, 2, kLongestMatch, [&](const Match& match) {
            if (match.token != context_.back(1) && match.at + 1 < sequence_.index.size())
                raise(out_.add(text[match.at + 1])[kOwnAfterEdit], 2 * amount(match.length - 1));
        });
    }

    void add_earlier_matches() {
        float total = 0;
        int count = 0, longest = 0;
        sources_.corpus.find(context_, sequence_.salt, kLongestMatch, [&](const Match& match) {
            total += match_weight(match.length), ++count;
            longest = std::max(longest, match.length);
            if (match.length == 1 && out_.find(match.token) < 0) return;  // too many, and too weak to add by itself
            auto& row = out_.add(match.token);
            raise(row[kEarlierLength], match.length);
            row[kEarlierShare] += match_weight(match.length);
            ++row[kEarlierCount];
        });
        for (int i = 0; count && i < out_.size(); ++i) {
            auto& row = out_[i];
            row[kEarlierLength] = 2 * amount(row[kEarlierLength]);
            row[kEarlierShare] /= total;
            row[kEarlierCount] = amount(row[kEarlierCount]);
        }
        out_.shared(kEarlierLongest) = 2 * amount(longest);
        out_.shared(kEarlierTotal) = amount(count);
    }

    void describe_uses() {
        for (int i = 0; i < out_.size(); ++i) {
            auto& row = out_[i];
            row[kRepeats] = out_.token(i) == context_.back(1) ? 1 : out_.token(i) == context_.back(2) ? 0.3f : 0;
            const auto found = sequence_.uses.find(out_.token(i));
            if (found == sequence_.uses.end()) continue;
            const Sequence::Uses& uses = found->second;
            row[kUsesInPrompt] = uses.in_prompt ? 0.5f + amount(std::min(uses.in_prompt, 64)) / 2 : 0;
            row[kUsesInAnswer] = uses.in_answer ? 0.5f + amount(std::min(uses.in_answer, 64)) / 2 : 0;
            row[kRecentlyUsed] = 8.f / (6 + context_.size - uses.last_at);
        }
    }

    void describe_luck() {
        const Noise noise(sequence_.noise_key, context_.size);
        const float temperature = out_.shared(kTemperature) = std::min(sequence_.temperature, 1.5f);
        for (int i = 0; i < out_.size(); ++i) {
            const float gumbel = -std::log(static_cast<float>(noise.exponential(out_.token(i))));
            out_[i][kLuck] = temperature * (gumbel - 0.58f) / 2;
            out_[i][kGoodLuck] = temperature * std::max(0.f, gumbel - 2) / 2;
        }
    }

    const Sources& sources_;
    const Sequence& sequence_;
    const Context context_;
    const int depth_;
    Candidates& out_;
    Prior::Answer phrases_;
};

}  // namespace
}  // namespace outrider::lookup
