// The evidence that the scorer weighs. A change here needs a new fit: see scripts/fit_scorer.py.
#pragma once

#include <array>

#include "text.h"

namespace outrider::lookup {

// About one candidate. Each is 0 where its source is silent, and seldom above 2. Names with "+ k" cover orders 1 to 4.
enum Feature {
    kPriorLogProb,  // all orders, smoothed
    kPriorProb,
    kPriorShare,  // + k
    kPriorLongestShare = kPriorShare + 4,
    kPriorLength,
    kPriorFrequency,
    kOwnLength,  // matches in the prompt and the answer
    kOwnIsLongest,
    kOwnShare,
    kOwnCount,
    kOwnInAnswer,
    kOwnIsNewest,
    kOwnAfterEdit,  // a match of all but the last token
    kUsesInPrompt,
    kUsesInAnswer,
    kRecentlyUsed,
    kRepeats,
    kEarlierLength,  // matches in earlier requests
    kEarlierShare,
    kEarlierCount,
    kRecycledProb,                         // + k
    kRecycledLogProb = kRecycledProb + 4,  // + k
    kHintProb = kRecycledLogProb + 4,      // at this depth
    kHintLogProb,
    kRunnerUpProb,  // at the depth before
    kRunnerUpLogProb,
    kTopicLogProb,  // in the row that chose the last known token
    kPredicted,
    kPredictedRun,
    kPredictedTrust,
    kPredictedStrayed,
    kLuck,  // the sampling noise
    kGoodLuck,
    kNumOwnFeatures,

    // About the context, and so the same for all its candidates.
    kPriorTotal = kNumOwnFeatures,  // + k
    kPriorLongest = kPriorTotal + 4,
    kPriorTopProb,
    kLastFrequency,
    kOwnLongest,
    kOwnTotal,
    kEarlierLongest,
    kEarlierTotal,
    kRecycledWeight,                      // + k
    kRecycledHere = kRecycledWeight + 4,  // + k; written by this request
    kHasHint = kRecycledHere + 4,
    kHintWeight,
    kHintTopProb,
    kHasRunnersUp,
    kLastProb,  // the target's, of the last known token
    kFirstDraft,
    kSecondDraft,
    kCopying,
    kBorrowing,
    kAnswerLength,
    kTemperature,
    kBias,
    kNumFeatures,
};

// The tokens that some source proposes after one context.
class Candidates {
  public:
    static constexpr int kMost = 128;
    using Row = std::array<float, kNumOwnFeatures>;

    void clear() {
        size_ = 0;
        places_.fill(0);
        shared_.fill(0);
    }

    int size() const { return size_; }
    Token token(int index) const { return tokens_[index]; }
    Row& operator[](int index) { return rows_[index]; }
    const Row& operator[](int index) const { return rows_[index]; }
    float& shared(int feature) { return shared_[feature - kNumOwnFeatures]; }
    const float* shared() const { return shared_.data(); }

    int find(Token token) const { return places_[place_of(token)] - 1; }

    // The token's row, or a spare one that nothing reads when the list is full.
    Row& add(Token token) {
        std::uint8_t& place = places_[place_of(token)];
        if (place) return rows_[place - 1];
        rows_[size_].fill(0);
        if (size_ == kMost) return rows_[kMost];
        tokens_[size_] = token;
        place = ++size_;
        return rows_[place - 1];
    }

  private:
    std::size_t place_of(Token token) const {
        std::size_t place = static_cast<std::uint32_t>(token) * 0x9E3779B9u >> 23;
        while (places_[place] && tokens_[places_[place] - 1] != token) place = (place + 1) % places_.size();
        return place;
    }

    int size_ = 0;
    std::array<std::uint8_t, 512> places_;
    std::array<Token, kMost> tokens_;
    std::array<Row, kMost + 1> rows_;
    std::array<float, kNumFeatures - kNumOwnFeatures> shared_;
};

}  // namespace outrider::lookup
