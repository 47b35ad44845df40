// Whether strided tensors share memory. The answer is exact, so interleaved views of one buffer do not overlap.

struct Axis {
    Int extent, stride;  // the stride is in bytes

    bool operator==(const Axis& other) const { return extent == other.extent && stride == other.stride; }
};

// A tensor's place in memory, less its address.
struct TensorLayout {
    const char* name = "";
    bool exists = false, written = false;
    Int type = 0, element_bytes = 1;
    Int bytes = 0;  // from its first byte to just past its last
    Int align = 256;
    std::vector<Axis> axes = {};
    std::vector<int> may_alias = {};  // the tensors that it may be the very same view as
};

// Decides whether an offset is a sum of index * stride over some axes, by a search from the largest stride down.
class OffsetSearch {
public:
    explicit OffsetSearch(std::vector<Axis> axes) {
        std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
        for (const Axis axis : axes)
            if (axis.extent > 1 && axis.stride > 0) add(axis);
        for (std::size_t i = 1; i < terms_.size(); ++i) {
            terms_[i].reach = terms_[i - 1].reach + (terms_[i].extent - 1) * terms_[i].stride;
            terms_[i].divisor = std::gcd(terms_[i - 1].divisor, terms_[i].stride);
        }
    }

    // A search that runs out of steps answers true.
    bool reaches(Int offset) { return search(terms_.size() - 1, offset); }

private:
    // `reach` and `divisor` cover this term and those before it; the divisor leaves out the first, of stride 1.
    struct Term { Int extent, stride, reach = 0, divisor = 0; };

    std::vector<Term> terms_ = {{1, 1}};
    int steps_left_ = 100000;

    // An axis that only continues an earlier one, leaving no gap, makes that one longer.
    void add(Axis axis) {
        for (Term& term : terms_) {
            if (axis.stride % term.stride != 0 || axis.stride / term.stride > term.extent) continue;
            term.extent += (axis.extent - 1) * (axis.stride / term.stride);
            terms_[0].reach = terms_[0].extent - 1;
            return;
        }
        terms_.push_back({axis.extent, axis.stride});
    }

    bool search(std::size_t level, Int offset) {
        const Term& term = terms_[level];
        if (offset < 0 || offset > term.reach) return false;
        if (level == 0) return true;
        if (offset % term.divisor > terms_[0].reach) return false;
        for (Int index = std::min(term.extent - 1, offset / term.stride); index >= 0; --index) {
            const Int rest = offset - index * term.stride;
            if (rest > terms_[level - 1].reach) break;
            if (--steps_left_ < 0 || search(level - 1, rest)) return true;
        }
        return false;
    }
};

// Returns whether two tensors share a byte.
inline bool overlap(CUdeviceptr a_address, const TensorLayout& a, CUdeviceptr b_address, const TensorLayout& b) {
    if (a.bytes == 0 || b.bytes == 0 || a_address + a.bytes <= b_address || b_address + b.bytes <= a_address) return false;
    // Counting b's indices back from its last byte makes the two sums of strides into one.
    std::vector<Axis> axes = {{a.element_bytes, 1}, {b.element_bytes, 1}};
    for (const TensorLayout* each : {&a, &b}) axes.insert(axes.end(), each->axes.begin(), each->axes.end());
    return OffsetSearch(std::move(axes)).reaches(Int(b_address + b.bytes - 1 - a_address));
}

// Returns whether two elements of a tensor have one address. They would first differ on some axis, where the
// difference is at least 1, and may differ either way on each later axis.
inline bool overlaps_itself(const TensorLayout& tensor) {
    std::vector<Axis> later;
    Int later_reach = 0;
    for (auto axis = tensor.axes.rbegin(); tensor.bytes != 0 && axis != tensor.axes.rend(); ++axis) {
        std::vector<Axis> differences = later;
        differences.push_back({axis->extent - 1, axis->stride});
        if (axis->extent > 1 && OffsetSearch(differences).reaches(later_reach - axis->stride)) return true;
        later.insert(later.end(), 2, *axis);
        later_reach += (axis->extent - 1) * axis->stride;
    }
    return false;
}
