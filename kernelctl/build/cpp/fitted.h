// This evaluates a fitted selector, as kernelctl.spec.fitted does. Its features are doubles that are stored after each
// operation, and its network is in fixed point, so both languages get the same scores.

inline Int whole(double value) { return Int(std::fmax(std::fmin(value, 0x1p62), -0x1p62)); }

// The values of two configs. Operations on these compile to SIMD instructions with no branches, at any level of optimisation.
using Pair = double __attribute__((vector_size(16)));

template <class Function>
inline Pair each(Pair a, Pair b, Function function) { return Pair{double(function(a[0], b[0])), double(function(a[1], b[1]))}; }

// Returns the nearest whole numbers, for values under 2^51 in size. The sum is volatile so that -ffast-math keeps it.
inline Pair nearest(Pair a) {
    const volatile Pair shifted = a + 0x1.8p52;
    return shifted - 0x1.8p52;
}

inline Pair floor_of(Pair a) {
    const Pair whole = nearest(a);
    return a * a < 0x1p102 ? (whole > a ? whole - 1 : whole) : a;
}

inline Pair clamped(Pair a, Pair least, Pair most) { return a = a > least ? a : least, a < most ? a : most; }

// Holds the values of a variant's program for some of its configs.
struct ProgramValues {
    std::size_t pairs;  // of configs
    std::vector<Pair> values;
    std::vector<std::size_t> starts;  // of each instruction's values, of which there is one pair unless they differ by config

    double at(const FittedVariant& variant, int instruction, std::size_t config) const {
        return values[starts[instruction] + config / 2 * variant.program[instruction].per_config][config % 2];
    }

    template <class Function>
    void apply(const Span<Instruction>& program, int index, Function function) {
        const int* args = program[index].args;
        const Pair *a = &values[starts[args[0]]], *b = &values[starts[args[1]]], *c = &values[starts[args[2]]];
        const std::size_t a_step = program[args[0]].per_config, b_step = program[args[1]].per_config, c_step = program[args[2]].per_config;
        for (Pair *result = &values[starts[index]], *end = values.data() + starts[index + 1]; result != end; a += a_step, b += b_step, c += c_step)
            *result++ = function(*a, *b, *c);
    }

    void run(const FittedVariant& variant, const Scope& s, const std::vector<int>& configs) {
        constexpr Pair zero{}, one{1, 1};
        pairs = (configs.size() + 1) / 2;
        values.resize(std::max(values.size(), variant.program.size * pairs));
        starts.resize(std::max(starts.size(), variant.program.size + 1));
        for (int index = 0; index < int(variant.program.size); ++index) {
            const Instruction& instruction = variant.program[index];
            Pair* result = &values[starts[index]];
            starts[index + 1] = starts[index] + (instruction.per_config ? pairs : 1);
#define KERNELCTL_OP(name, result) \
    case Op::name: apply(variant.program, index, [&]([[maybe_unused]] Pair a, [[maybe_unused]] Pair b, [[maybe_unused]] Pair c) -> Pair { return result; }); break
#define KERNELCTL_SCALAR_OP(name, result) KERNELCTL_OP(name, each(a, b, [&]([[maybe_unused]] double x, [[maybe_unused]] double y) { return result; }))
            switch (instruction.op) {
                case Op::constant: *result = instruction.value * one; break;
                case Op::input: {
                    const int slot = int(instruction.value);
                    *result = double(slot >= 0 ? s.values[slot] : slot == sms_slot ? s.gpu.sms : s.gpu.max_shared) * one;
                    break;
                }
                case Op::column: {
                    const double* column = &variant.columns[std::size_t(instruction.value)];
                    for (std::size_t i = 0; i < pairs; ++i) result[i] = Pair{column[configs[2 * i]], column[configs[std::min(2 * i + 1, configs.size() - 1)]]};
                    break;
                }
                KERNELCTL_SCALAR_OP(clusters, s.gpu.resident_clusters(y >= 1 && y < 9 ? Int(y) : 0));
                KERNELCTL_OP(add, a + b);
                KERNELCTL_OP(sub, a - b);
                KERNELCTL_OP(mul, a * b);
                KERNELCTL_OP(div, a / b);
                KERNELCTL_OP(floor, floor_of(a));
                KERNELCTL_OP(ceil, zero - floor_of(zero - a));
                KERNELCTL_OP(min, (a < b) | (a != a) ? a : b);
                KERNELCTL_OP(max, (a > b) | (a != a) ? a : b);
                KERNELCTL_SCALAR_OP(sqrt, std::sqrt(x));
                KERNELCTL_SCALAR_OP(log2, std::log2(x));
                KERNELCTL_SCALAR_OP(pow, std::pow(x, y));
                KERNELCTL_SCALAR_OP(bit_and, whole(x) & whole(y));
                KERNELCTL_SCALAR_OP(bit_or, whole(x) | whole(y));
                KERNELCTL_SCALAR_OP(bit_xor, whole(x) ^ whole(y));
                KERNELCTL_OP(eq, a == b ? one : zero);
                KERNELCTL_OP(lt, a < b ? one : zero);
                KERNELCTL_OP(le, a <= b ? one : zero);
                KERNELCTL_OP(both, a != zero ? (b != zero ? one : zero) : zero);
                KERNELCTL_OP(either, a != zero ? one : (b != zero ? one : zero));
                KERNELCTL_OP(is_zero, a == zero ? one : zero);
                KERNELCTL_OP(where, a != zero ? b : c);
            }
#undef KERNELCTL_SCALAR_OP
#undef KERNELCTL_OP
        }
    }
};

template <int Count>
inline std::int32_t dot(const std::int16_t* a, const std::int16_t* b) {
    std::int32_t sum = 0;
    for (int i = 0; i < Count; ++i) sum += a[i] * b[i];
    return sum;
}

inline std::int16_t activated(std::int32_t sum, std::int32_t bias) {
    return std::int16_t(std::clamp((sum >> fixed_point_bits) + bias, 0, max_network_value));
}

// Returns a config's predicted log2 of microseconds, in fixed point. `inputs` are its scaled features.
inline Int network_score(const FittedModel& model, const FittedVariant& variant, const FittedConfig& config, const std::int16_t* inputs, double log_prior) {
    std::int16_t first[first_width], second[second_width];
    for (int i = 0; i < first_width; ++i) first[i] = activated(dot<feature_count>(&variant.weights[i * feature_count], inputs), config.biases[i]);
    for (int i = 0; i < second_width; ++i) second[i] = activated(dot<first_width>(&model.weights[i * first_width], first), model.biases[i]);
    constexpr Int one = 1 << fixed_point_bits;
    return dot<second_width>(model.output.data, second) + (model.output[second_width] + Int(std::rint(log_prior * one))) * one;
}

struct ScoredConfig {
    Int score;
    std::size_t place;  // among those scored, which breaks a tie
    const FittedConfig* config;
};

// A variant's configs that take part in one call, with their program's values.
struct VariantValues {
    std::vector<int> configs;
    ProgramValues program;

    double feature(const FittedVariant& variant, int index, std::size_t config) {
        const double raw = program.at(variant, variant.features[index], config);
        return raw > 0 ? std::min(raw, most_feature) : 0;
    }
};

// Appends the scores of the configs that are considered, and of the other legal ones whose prior is under `rival_limit`.
inline void score_configs(const FittedModel& model, const FittedVariant& variant, VariantValues& own, double rival_limit, std::vector<ScoredConfig>& scored) {
    std::int16_t inputs[feature_count] = {};
    double raws[feature_count], logs[feature_count];
    bool is_first = true;
    for (std::size_t i = 0; i < own.configs.size(); ++i) {
        const double standing = own.program.at(variant, variant.standing, i);
        if (standing != considered && !(standing == legal && own.feature(variant, 0, i) < rival_limit)) continue;
        for (int f = 0; f < feature_count; ++f) {
            if (!is_first && !variant.program[variant.features[f]].per_config) continue;
            const double raw = own.feature(variant, f, i);  // often that of the config before, which saves a logarithm
            if (is_first || raw != raws[f]) raws[f] = raw, logs[f] = std::log2(raw + least_feature);
        }
        is_first = false;
        for (int f = 0; f < feature_count; f += 2) {
            const auto row = [&](int r) { return Pair{double(variant.scaling[r * feature_count + f]), double(variant.scaling[r * feature_count + f + 1])}; };
            const Pair scaled = clamped(nearest((Pair{logs[f], logs[f + 1]} - row(0) * (1.0 / (1 << fixed_point_bits))) * row(1)), row(2), row(3));
            inputs[f] = std::int16_t(scaled[0]), inputs[f + 1] = std::int16_t(scaled[1]);
        }
        const FittedConfig& config = variant.configs[own.configs[i]];
        scored.push_back({network_score(model, variant, config, inputs, logs[0]), scored.size(), &config});
    }
}

// Returns the configs that suit the call, the fastest first.
// Only those that are worth scoring at the sizes in `size_slots` take part, unless none of them suits the call.
inline std::vector<ScoredConfig> rank_configs(const Kernel& kernel, const FittedModel& model, const Scope& s, const std::vector<int>& size_slots) {
    thread_local std::vector<VariantValues> values;
    values.resize(std::max(values.size(), model.variants.size));
    std::vector<ScoredConfig> scored;
    std::vector<int> axes;
    scored.reserve(32);
    for (int axis = 0; axis < int(kernel.size_slots.size); ++axis)
        if (std::count(size_slots.begin(), size_slots.end(), kernel.size_slots[axis])) axes.push_back(axis);
    for (int pass = 0; pass < 2 && scored.empty(); ++pass, axes.clear()) {
        double least_prior = HUGE_VAL;
        for (std::size_t v = 0; v < model.variants.size; ++v) {
            const FittedVariant& variant = model.variants[v];
            VariantValues& own = values[v];
            own.configs.clear();
            for (int index = 0; index < int(variant.configs.size); ++index) {
                const FittedConfig& config = variant.configs[index];
                const auto is_near = [&](int axis) {
                    const Int size = s.values[kernel.size_slots[axis]];
                    return config.least[axis] <= size && size <= config.most[axis];
                };
                if (std::all_of(axes.begin(), axes.end(), is_near)) own.configs.push_back(index);
            }
            if (!own.configs.empty()) own.program.run(variant, s, own.configs);
            for (std::size_t i = 0; i < own.configs.size(); ++i)
                if (own.program.at(variant, variant.standing, i) == considered) least_prior = std::min(least_prior, own.feature(variant, 0, i));
        }
        for (std::size_t v = 0; v < model.variants.size; ++v) score_configs(model, model.variants[v], values[v], rival_share * least_prior, scored);
    }
    std::sort(scored.begin(), scored.end(), [](const ScoredConfig& a, const ScoredConfig& b) { return std::tie(a.score, a.place) < std::tie(b.score, b.place); });
    return scored;
}
