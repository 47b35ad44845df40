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

// Where an instruction's values are. Those that do not differ by config are one pair, with a step of 0.
struct ValueRow {
    const Pair* first;
    std::size_t step;

    double operator[](std::size_t config) const { return first[config / 2 * step][config % 2]; }
};

// Computes the values from `result` to `end`, which are one pair or an even number of them.
template <class Function>
inline void apply(Pair* result, const Pair* end, ValueRow a, ValueRow b, ValueRow c, Function function) {
    if (result + 1 == end) return void(*result = function(*a.first, *b.first, *c.first));
    for (; result != end; result += 2, a.first += 2 * a.step, b.first += 2 * b.step, c.first += 2 * c.step)
        result[0] = function(*a.first, *b.first, *c.first), result[1] = function(a.first[a.step], b.first[b.step], c.first[c.step]);
}

// Holds the values of a variant's program for some of its configs.
struct ProgramValues {
    std::vector<Pair> values;
    std::vector<ValueRow> rows;  // one for each instruction

    void run(const FittedVariant& variant, const Scope& s, std::vector<int> configs) {
        constexpr Pair zero{}, one{1, 1};
        const std::size_t pairs = (configs.size() + 3) / 4 * 2;
        configs.resize(2 * pairs);
        values.resize(std::max(values.size(), variant.program.size * pairs));
        rows.resize(std::max(rows.size(), variant.program.size));
        ValueRow *const done = rows.data(), *next = done;
        Pair* end = values.data();
        for (const Instruction& instruction : variant.program) {
            Pair* const result = end;
            const int* args = instruction.args;
            end += instruction.per_config ? pairs : 1;
            *next++ = {result, instruction.per_config};
#define KERNELCTL_OP(name, value) \
    case Op::name: apply(result, end, done[args[0]], done[args[1]], done[args[2]], [&]([[maybe_unused]] Pair a, [[maybe_unused]] Pair b, [[maybe_unused]] Pair c) -> Pair { return value; }); break
#define KERNELCTL_SCALAR_OP(name, value) KERNELCTL_OP(name, each(a, b, [&]([[maybe_unused]] double x, [[maybe_unused]] double y) { return value; }))
            switch (instruction.op) {
                case Op::constant: *result = instruction.value * one; break;
                case Op::input: {
                    const int slot = int(instruction.value);
                    *result = double(slot >= 0 ? s.values[slot] : slot == sms_slot ? s.gpu.sms : s.gpu.max_shared) * one;
                    break;
                }
                case Op::column: {
                    const double* column = &variant.columns[std::size_t(instruction.value)];
                    for (std::size_t i = 0; i < pairs; ++i) result[i] = Pair{column[configs[2 * i]], column[configs[2 * i + 1]]};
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

// Computes one layer of the network. The sums come first, four to a loop, so that each loop compiles to SIMD instructions.
template <int Inputs, int Outputs>
inline void apply_layer(const std::int16_t* weights, const std::int16_t* biases, const std::int16_t* inputs, std::int16_t (&outputs)[Outputs]) {
    std::int32_t sums[Outputs];
    for (int i = 0; i < Outputs; i += 4, weights += 4 * Inputs) {
        std::int32_t a = 0, b = 0, c = 0, d = 0;
        for (int j = 0; j < Inputs; ++j) {
            a += weights[j] * inputs[j], b += weights[Inputs + j] * inputs[j];
            c += weights[2 * Inputs + j] * inputs[j], d += weights[3 * Inputs + j] * inputs[j];
        }
        sums[i] = a, sums[i + 1] = b, sums[i + 2] = c, sums[i + 3] = d;
    }
    for (int i = 0; i < Outputs; ++i) sums[i] = std::min(std::max((sums[i] >> fixed_point_bits) + biases[i], 0), max_network_value);
    for (int i = 0; i < Outputs; ++i) outputs[i] = std::int16_t(sums[i]);
}

// Returns a config's predicted log2 of microseconds, in fixed point. `inputs` are its scaled features.
inline Int network_score(const FittedModel& model, const FittedVariant& variant, const FittedConfig& config, const std::int16_t* inputs, double log_prior) {
    std::int16_t first[first_width], second[second_width];
    apply_layer<feature_count>(variant.weights.data, config.biases.data, inputs, first);
    apply_layer<first_width>(model.weights.data, model.biases.data, first, second);
    constexpr Int one = 1 << fixed_point_bits;
    return dot<second_width>(model.output.data, second) + (model.output[second_width] + Int(std::rint(log_prior * one))) * one;
}

struct ScoredConfig {
    Int score;
    std::size_t place;  // among those scored, which breaks a tie
    const FittedConfig* config;
};

inline double bounded(double feature) { return feature > 0 ? std::min(feature, most_feature) : 0; }

// A variant's configs that take part in one call, with their program's values.
struct VariantValues {
    std::vector<int> configs;
    ProgramValues program;

    double standing(const FittedVariant& variant, std::size_t config) const { return program.rows[variant.standing][config]; }
    double prior(const FittedVariant& variant, std::size_t config) const { return bounded(program.rows[variant.features[0]][config]); }
};

// Appends the scores of the configs that are considered, and of the other legal ones whose prior is under `rival_limit`.
inline void score_configs(const FittedModel& model, const FittedVariant& variant, const VariantValues& own, double rival_limit, std::vector<ScoredConfig>& scored) {
    std::int16_t inputs[feature_count] = {};
    double raws[feature_count] = {}, logs[feature_count];
    std::fill(logs, logs + feature_count, std::log2(least_feature));
    for (std::size_t i = 0; i < own.configs.size(); ++i) {
        const double standing = own.standing(variant, i);
        if (standing != considered && !(standing == legal && own.prior(variant, i) < rival_limit)) continue;
        const ValueRow* const rows = own.program.rows.data();
        for (int f = 0; f < feature_count; ++f)  // many are those of the config before, which saves a logarithm
            if (const double raw = rows[variant.features[f]][i]; raw != raws[f]) raws[f] = raw, logs[f] = std::log2(bounded(raw) + least_feature);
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
                if (own.standing(variant, i) == considered) least_prior = std::min(least_prior, own.prior(variant, i));
        }
        for (std::size_t v = 0; v < model.variants.size; ++v) score_configs(model, model.variants[v], values[v], rival_share * least_prior, scored);
    }
    std::sort(scored.begin(), scored.end(), [](const ScoredConfig& a, const ScoredConfig& b) { return std::tie(a.score, a.place) < std::tie(b.score, b.place); });
    return scored;
}
