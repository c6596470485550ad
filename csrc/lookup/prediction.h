// Follows an answer through the text that it is expected to resemble, and finds its place again after an edit.
#pragma once

#include <cmath>

#include "matches.h"

namespace outrider::lookup {

struct Cursor {
    int at = 0;       // the place of the token expected next
    int run = 0;      // tokens matched just before it
    int anchor = 0;   // where the cursor last was with a long run behind it
    int strayed = 0;  // tokens since then
};

class Prediction {
  public:
    explicit Prediction(const Tokens& tokens) {
        for (const Token token : tokens) index_.append(token);
    }

    Token expected(const Cursor& cursor) const {
        return cursor.at < index_.size() ? index_.tokens()[cursor.at] : kBreak;
    }

    // The cursor after the last token of `context`.
    Cursor advance(const Cursor& cursor, Context context) const {
        if (!index_.size()) return cursor;
        if (!cursor.strayed && expected(cursor) == context.back(1))
            return {cursor.at + 1, cursor.run + 1, cursor.at + 1, 0};

        // With no match, suppose that one token replaced another. A match must be longer the further away it is.
        Cursor best{std::min(cursor.at + 1, index_.size()), 0, cursor.anchor, cursor.strayed + 1};
        float best_score = 0;
        const auto consider = [&](int at, int length) {
            const int distance = at > cursor.anchor ? at - cursor.anchor : 4 * (cursor.anchor - at);
            const float score = length + 0.5f - 0.25f * std::log2(1.f + distance);
            if (length && score > best_score) best_score = score, best.at = at, best.run = length;
        };
        for (int at = cursor.anchor + 1; at <= std::min(cursor.anchor + kNearby, index_.size()); ++at)
            consider(at, context.common_length(index_.before(at), kLongest));
        index_.find(context, 0, 2, kLongest, [&](const Match& match) { consider(match.at, match.length); });
        if (best.run >= kLongRun) best.anchor = best.at, best.strayed = 0;
        return best;
    }

  private:
    static constexpr int kNearby = 48, kLongest = 16, kLongRun = 4;

    MatchIndex index_;
};

}  // namespace outrider::lookup
