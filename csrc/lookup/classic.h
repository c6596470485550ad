// The two matching drafters that vLLM has. Their probabilities are rough: the planner calibrates them.
#pragma once

#include "grow.h"
#include "sequence.h"

namespace outrider::lookup {

// One chain: what followed the longest match, of `shortest` to `longest` tokens, and of those the most recent.
inline Tree draft_ngram(Sequence& sequence, int shortest, int longest, const Budget& budget) {
    const MatchIndex& index = sequence.index;
    int start = index.size(), length = shortest - 1;
    for (int at = index.size() - 1; at > length && length < longest; --at) {
        const int found = index.before(at).common_length(index.tokens(), longest);
        if (found > length) start = at, length = found;
    }
    const auto guess = [&](const Tree&, int depth, Context, std::vector<Guess>& guesses) {
        if (start + depth < index.size())
            guesses.push_back({index.tokens()[start + depth], std::min(0.9f, 1 - 2.f / (length + depth + 2))});
    };
    return Grower(sequence.text, guess).grow(budget);
}

// A tree: what most often followed the longest matching suffix, in this request or in earlier ones.
inline Tree draft_suffix(Sequence& sequence, const Corpus& corpus, int longest, const Budget& budget) {
    const auto guess = [&](const Tree&, int, Context context, std::vector<Guess>& guesses) {
        int length = 0, total = 0;
        const auto count = [&](const Match& match) {
            if (match.length > length) length = match.length, total = 0, guesses.clear();
            if (match.length < length) return;
            auto same = std::find_if(guesses.begin(), guesses.end(), [&](Guess g) { return g.token == match.token; });
            if (same == guesses.end()) same = guesses.insert(same, {match.token, 0});
            ++same->prob, ++total;
        };
        sequence.index.find(context, 0, 1, longest, count);
        corpus.find(context, sequence.salt, longest, count);
        for (Guess& g : guesses) g.prob /= total + 3.f / length;
    };
    return Grower(sequence.text, guess).grow(budget);
}

}  // namespace outrider::lookup
