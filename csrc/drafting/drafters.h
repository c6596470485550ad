// What growing a tree asks of drafters and grammars. bindings.cpp forwards the calls that Python answers.
#pragma once

#include <optional>
#include <utility>

#include "../lookup/text.h"

namespace outrider::drafting {

using lookup::Token;
using lookup::Tokens;
using Path = Tokens;  // the drafts after a request's last token; empty for the root

struct Candidate {
    Token token;
    double prob;
};

// A drafter's likeliest next tokens, in descending order. The remainder of 1 is the probability that all are wrong.
using Probs = std::vector<Candidate>;

inline const Candidate* find(const Probs& probs, Token token) {
    const auto found = std::find_if(probs.begin(), probs.end(), [&](Candidate one) { return one.token == token; });
    return found == probs.end() ? nullptr : &*found;
}

inline double total(const Probs& probs) {
    double sum = 0;
    for (const Candidate& one : probs) sum += one.prob;
    return sum;
}

// A matching drafter, for one request in one step. It needs no pass, so it can be asked about any path.
struct Matcher {
    virtual ~Matcher() = default;
    virtual Probs after(const Path& path, int count) = 0;
};

// The methods of `GrammarCursor` in interfaces.py.
struct Grammar {
    virtual ~Grammar() = default;
    virtual std::optional<Token> forced(const Path& path) = 0;
    virtual bool goes_on(const Path& path) = 0;
    virtual Tokens allowed(const Path& path, const Tokens& tokens) = 0;
    virtual Probs hint(const Path& path) = 0;
};

struct Request {
    int index;  // in the step
    Token last_token;
    int num_generated, num_left;
    std::vector<Matcher*> matchers;
    Grammar* grammar;  // may be null
};

// The attributes and methods of `LearnedDrafter` in drafters/learned.py. A request is named by its index.
struct Learned {
    enum class Expands { kLevel, kSubtree, kBlock };
    using Work = std::vector<std::pair<int, std::vector<Path>>>;

    Expands expands;
    bool infers_nodes;

    virtual ~Learned() = default;
    virtual int max_nodes(int request) = 0;
    virtual int backlog(int request) = 0;
    virtual void catch_up(int request) = 0;
    virtual std::vector<std::vector<Probs>> expand(const Work& work, int count) = 0;
    virtual std::optional<Probs> without_pass(int request, const Path& path, int count) = 0;
};

}  // namespace outrider::drafting
