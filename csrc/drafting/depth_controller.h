// Decides whether a learned drafter's next pass is worth its time. That sets its depth, pauses it and retries it.
//
// A pass's mass is the sum of its nodes' path probabilities, and its yield is the tokens that it adds to the trees for
// each unit of mass. Yields and times are moving averages. A pass that is expected to lose time runs only if the
// exploration budget covers the loss.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <stdexcept>

namespace outrider::drafting {

// Updates a moving average of time. It falls faster than it rises, because a slow pass may have been interrupted.
inline double smooth_seconds(double average, double seconds) {
    return std::min(average + 0.2 * (std::min(seconds, 2 * average) - average), 1.25 * seconds);
}

class DepthController {
  public:
    // Until a pass has been timed, it is taken to cost `relative_size` of the target's.
    explicit DepthController(double relative_size)
        : relative_size_(relative_size), num_idle_steps_(relative_size < 0.5 ? 0 : kMaxIdleSteps) {}

    bool is_useful() const { return num_idle_steps_ < kMaxIdleSteps; }

    // False while it is paused and cannot afford another try, so that a step need not even plan a pass.
    bool may_run() const { return is_useful() || exploration_ >= last_loss_ || num_idle_steps_ % kRecheckSteps == 0; }

    std::optional<std::array<double, 2>> measured_costs() const {
        if (!timed_passes_) return std::nullopt;
        return std::array{pass_seconds_, row_seconds_};
    }

    void restore_costs(std::array<double, 2> costs) {
        for (const double seconds : costs) {
            if (!(seconds > 0 && seconds < 1e3)) throw std::invalid_argument("not the times of a pass and a row");
        }
        pass_seconds_ = costs[0], row_seconds_ = costs[1], timed_passes_ = timed_rows_ = true;
    }

    void start_step(double plain_seconds, double tokens_per_second, int num_requests) {
        plain_seconds_ = plain_seconds, tokens_per_second_ = tokens_per_second;
        exploration_ += kExplorationShare;
        ++num_idle_steps_;
        if (!timed_passes_) pass_seconds_ = relative_size_ * plain_seconds / slowdown(num_requests);
        if (!timed_rows_) row_seconds_ = pass_seconds_ / kKnee;
    }

    // The path probability from which a node is worth one more row in a pass.
    double min_prob(int pass_index) const {
        return 0.7 * pass_seconds_ / kKnee * tokens_per_second_ / std::max(yield(pass_index), 0.05);
    }

    // Whether to run a pass. The `backlog` rows must run first, but their cost is spread over the `steps` left.
    bool allows(int pass_index, double mass, int rows, int backlog, double steps) {
        const double saved = yield(pass_index) * mass / tokens_per_second_ - pass_seconds_ * slowdown(rows);
        const double catch_up_seconds = backlog * row_seconds_;
        if (steps * std::min(kStepToPassGain * saved, kMaxCatchUpShare * plain_seconds_) > catch_up_seconds) {
            num_idle_steps_ = 0;
            exploration_ = std::min(exploration_, kExplorationSteps);
            return true;
        }
        last_loss_ = (catch_up_seconds - saved) / plain_seconds_;
        if (last_loss_ > exploration_) return false;
        exploration_ -= last_loss_;
        return true;
    }

    void record_pass(int pass_index, double mass, double gain, int rows, double seconds) {
        Sums& sums = sums_[place(pass_index)];
        sums.gain += gain - kYieldDecay * sums.gain;
        sums.mass += mass - kYieldDecay * sums.mass;
        seconds /= slowdown(rows);
        pass_seconds_ = timed_passes_ ? smooth_seconds(pass_seconds_, seconds) : std::min(seconds, max_first_seconds());
        timed_passes_ = true;
    }

    void record_backlog(int rows, double seconds) {
        seconds /= slowdown(rows) * kKnee;
        const double first = std::min(seconds, max_first_seconds() / kKnee);
        row_seconds_ = timed_rows_ ? smooth_seconds(row_seconds_, seconds) : first;
        timed_rows_ = true;
    }

  private:
    static constexpr double kKnee = 12;                // about the rows that double the time of a pass
    static constexpr double kExplorationShare = 0.01;  // of the time, which may go on passes that are expected to lose
    static constexpr double kExplorationSteps = 3;     // the budget at the start, and its cap while drafting is useful
    static constexpr double kYieldDecay = 0.06;
    static constexpr double kStepToPassGain = 2;  // A step's passes together gain about twice what the first does.
    // Catching up may take this share of a plain step for each step left. A good drafter saves about a fifth of the
    // time that lookup alone would take, and an answer may end early.
    static constexpr double kMaxCatchUpShare = 0.14;
    static constexpr int kMaxIdleSteps = 8;  // without a worthwhile pass, after which the drafter is paused
    static constexpr int kRecheckSteps = 8;  // A paused drafter is weighed again this often, since batches change.

    struct Sums {
        double gain, mass;
    };

    // The time of a pass of this many rows, as a multiple of the shortest pass.
    static double slowdown(int rows) { return std::hypot(1, rows / kKnee); }
    static int place(int pass_index) { return std::clamp(pass_index, 0, 2); }

    double yield(int pass_index) const {
        return std::max(sums_[place(pass_index)].gain / sums_[place(pass_index)].mass, 0.0);
    }

    // A first timing is clipped, because it may include compiling kernels.
    double max_first_seconds() const { return std::max(2 * relative_size_, 1.0) * plain_seconds_; }

    const double relative_size_;
    double plain_seconds_ = 1, tokens_per_second_ = 1;  // of the target, in this step
    double pass_seconds_ = 0;                           // of a pass of one row
    double row_seconds_ = 0;                            // of each row in a long pass
    bool timed_passes_ = false, timed_rows_ = false;
    Sums sums_[3] = {{2.4, 3}, {1.65, 3}, {1.65, 3}};         // by the pass's index; the last also covers later passes
    double exploration_ = kExplorationSteps, last_loss_ = 0;  // in plain steps
    std::int64_t num_idle_steps_;
};

}  // namespace outrider::drafting
