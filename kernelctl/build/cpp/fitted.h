// This evaluates a fitted selector, as kernelctl.spec.fitted does. Its features are doubles that are stored after each
// operation, and its network is in fixed point, so both languages get the same scores.

inline Int whole(double value) { return Int(std::fmax(std::fmin(value, 0x1p62), -0x1p62)); }

// Holds the values of a variant's program for some of its configs.
struct ProgramValues {
    std::size_t count;  // of configs
    std::vector<double> values;

    double* of(int instruction) { return values.data() + instruction * count; }

    // Computes an instruction for each config, or once for them all.
    template <class Function>
    void apply(const Span<Instruction>& program, int index, Function function) {
        const Instruction& instruction = program[index];
        const double *a = of(instruction.args[0]), *b = of(instruction.args[1]), *c = of(instruction.args[2]);
        double* result = of(index);
        if (!instruction.per_config) return std::fill_n(result, count, double(function(*a, *b, *c))), void();
        for (std::size_t i = 0; i < count; ++i) result[i] = function(a[i], b[i], c[i]);
    }

    void run(const FittedVariant& variant, const Scope& s, const std::vector<int>& configs) {
        count = configs.size();
        values.resize(std::max(values.size(), variant.program.size * count));
        for (int index = 0; index < int(variant.program.size); ++index) {
            const Instruction& instruction = variant.program[index];
            const int slot = int(instruction.value * (instruction.op == Op::input || instruction.op == Op::column));
#define KERNELCTL_OP(name, result) \
    case Op::name: apply(variant.program, index, [&]([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c) { return result; }); break
            switch (instruction.op) {
                case Op::column:
                    for (std::size_t i = 0; i < count; ++i) of(index)[i] = variant.columns[slot + configs[i]];
                    break;
                KERNELCTL_OP(constant, instruction.value);
                KERNELCTL_OP(input, slot >= 0 ? s.values[slot] : slot == sms_slot ? s.gpu.sms : s.gpu.max_shared);
                KERNELCTL_OP(clusters, s.gpu.resident_clusters(b >= 1 && b < 9 ? Int(b) : 0));
                KERNELCTL_OP(add, a + b);
                KERNELCTL_OP(sub, a - b);
                KERNELCTL_OP(mul, a * b);
                KERNELCTL_OP(div, a / b);
                KERNELCTL_OP(floor, std::floor(a));
                KERNELCTL_OP(ceil, std::ceil(a));
                KERNELCTL_OP(min, a < b || a != a ? a : b);
                KERNELCTL_OP(max, a > b || a != a ? a : b);
                KERNELCTL_OP(sqrt, std::sqrt(a));
                KERNELCTL_OP(log2, std::log2(a));
                KERNELCTL_OP(pow, std::pow(a, b));
                KERNELCTL_OP(bit_and, whole(a) & whole(b));
                KERNELCTL_OP(bit_or, whole(a) | whole(b));
                KERNELCTL_OP(bit_xor, whole(a) ^ whole(b));
                KERNELCTL_OP(eq, a == b);
                KERNELCTL_OP(lt, a < b);
                KERNELCTL_OP(le, a <= b);
                KERNELCTL_OP(both, a != 0 && b != 0);
                KERNELCTL_OP(either, a != 0 || b != 0);
                KERNELCTL_OP(is_zero, a == 0);
                KERNELCTL_OP(where, a != 0 ? b : c);
            }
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
        const double raw = program.of(variant.features[index])[config];
        return raw > 0 ? std::min(raw, most_feature) : 0;
    }
};

// Appends the scores of the configs that are considered, and of the other legal ones whose prior is under `rival_limit`.
inline void score_configs(const FittedModel& model, const FittedVariant& variant, VariantValues& own, double rival_limit, std::vector<ScoredConfig>& scored) {
    std::int16_t inputs[feature_count] = {};
    double values[feature_count], log_prior = 0;
    std::fill_n(values, feature_count, -1.0);
    for (std::size_t i = 0; i < own.configs.size(); ++i) {
        const double standing = own.program.of(variant.standing)[i];
        if (standing != considered && !(standing == legal && own.feature(variant, 0, i) < rival_limit)) continue;
        for (int f = 0; f < feature_count; ++f) {
            const double value = own.feature(variant, f, i);
            if (value == values[f]) continue;  // as for the config before
            const double log = std::log2((values[f] = value) + least_feature), centre = variant.scaling[f] / double(1 << fixed_point_bits);
            const double scaled = std::rint((log - centre) * variant.scaling[feature_count + f]);
            inputs[f] = std::int16_t(std::min<double>(std::max<double>(scaled, variant.scaling[2 * feature_count + f]), variant.scaling[3 * feature_count + f]));
            if (f == 0) log_prior = log;
        }
        const FittedConfig& config = variant.configs[own.configs[i]];
        scored.push_back({network_score(model, variant, config, inputs, log_prior), scored.size(), &config});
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
                if (own.program.of(variant.standing)[i] == considered) least_prior = std::min(least_prior, own.feature(variant, 0, i));
        }
        for (std::size_t v = 0; v < model.variants.size; ++v) score_configs(model, model.variants[v], values[v], rival_share * least_prior, scored);
    }
    std::sort(scored.begin(), scored.end(), [](const ScoredConfig& a, const ScoredConfig& b) { return std::tie(a.score, a.place) < std::tie(b.score, b.place); });
    return scored;
}
