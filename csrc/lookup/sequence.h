// What drafting knows of one request.
#pragma once

#include <atomic>
#include <unordered_map>

#include "hints.h"
#include "prediction.h"

namespace outrider::lookup {

struct Sequence {
    struct Uses {
        int in_prompt = 0, in_answer = 0, last_at = 0;
    };

    Sequence(int num_prompt_tokens, std::uint64_t salt, std::uint64_t noise_key, float temperature,
             const Tokens& expected)
        : num_prompt_tokens(num_prompt_tokens),
          salt(salt),
          noise_key(noise_key),
          temperature(temperature),
          prediction(expected) {}

    int size() const { return text.size(); }

    void extend(const Tokens& tokens) {
        for (const Token token : tokens) {
            const bool in_answer = size() >= num_prompt_tokens;
            Uses& use = uses[token];
            if (in_answer) {
                int longest = 0;
                index.find(text, 0, 1, 4, [&](const Match& match) {
                    if (match.token == token) longest = std::max(longest, match.length);
                });
                copying += kRecent * (longest / 4.f - copying);
                borrowing += kRecent * ((use.in_prompt > 0) - borrowing);
                trust += kRecent * ((prediction.expected(cursor) == token) - trust);
            }
            ++(in_answer ? use.in_answer : use.in_prompt);
            use.last_at = size();
            text.push_back(token);
            index.append(token);
            if (in_answer) cursor = prediction.advance(cursor, text);
        }
    }

    const int num_prompt_tokens;
    const std::uint64_t salt, noise_key;
    const float temperature;
    const Prediction prediction;
    const std::uint32_t id = next_id++;

    Tokens text;       // a draft's path is appended while its children are guessed
    MatchIndex index;  // never holds drafts
    std::unordered_map<Token, Uses> uses;
    Cursor cursor;
    Hints hints;
    // Recent shares of the answer's tokens: that continued a match, that occur in the prompt, that were predicted.
    float copying = 0.25f, borrowing = 0.5f, trust = 0.5f;

  private:
    static constexpr float kRecent = 0.08f;
    static inline std::atomic<std::uint32_t> next_id = 1;
};

}  // namespace outrider::lookup
