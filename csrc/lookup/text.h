// Tokens, and the contexts that drafting looks up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace outrider::lookup {

using Token = std::int32_t;
using Tokens = std::vector<Token>;

constexpr Token kBreak = -1;  // separates documents, and matches nothing

// The text before the token to guess.
struct Context {
    const Token* end;
    int size;

    Context(const Token* end, int size) : end(end), size(size) {}
    Context(const Tokens& tokens) : Context(tokens.data() + tokens.size(), tokens.size()) {}

    Token back(int distance) const { return distance <= size ? end[-distance] : kBreak; }
    Context without_last(int count) const { return {end - count, size - count}; }

    // How many tokens, up to `most`, both contexts end with.
    int common_length(Context other, int most) const {
        most = std::min({most, size, other.size});
        int length = 0;
        while (length < most && end[-1 - length] == other.end[-1 - length] && end[-1 - length] != kBreak) ++length;
        return length;
    }

    std::uint64_t hash(int length, std::uint64_t salt) const {
        for (int distance = 1; distance <= length; ++distance) {
            salt = (salt + static_cast<std::uint32_t>(back(distance)) + 1) * 0x9E3779B97F4A7C15ull;
            salt ^= salt >> 29;
        }
        return salt;
    }
};

struct Guess {
    Token token;
    float prob;
};

}  // namespace outrider::lookup
