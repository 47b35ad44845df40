// The types of a bundle's tables. All of them are constant data, which costs the compiler little and needs no setup.

// A view of a constant array.
template <class Element>
struct Span {
    const Element* data = nullptr;
    std::size_t size = 0;

    const Element* begin() const { return data; }
    const Element* end() const { return data + size; }
    const Element& operator[](std::size_t index) const { return data[index]; }
};

// One cubin, and the limits on launching its kernel.
struct Image {
    const char* cubin;
    const char* symbol;
    Int target, max_threads, static_shared;
    std::array<Int, 3> cluster;  // from __cluster_dims__, or zeros
    Int shared_per_sm, shared_reserved, shared_granule;
    std::array<unsigned char, 32> blocks_by_warps;  // per SM, for blocks of 1, 2, ... warps and no shared memory
    const Int* type_sizes;                          // of the C++ types in the launch's `shared`

    // Returns how many blocks fit on one SM.
    Int blocks_per_sm(Int threads, Int dynamic_shared) const {
        if (threads < 1 || threads > 1024 || dynamic_shared < 0 || dynamic_shared > shared_per_sm) return 0;
        const Int granules = (static_shared + dynamic_shared + shared_reserved + shared_granule - 1) / shared_granule;
        return std::min<Int>(blocks_by_warps[(threads - 1) / 32], shared_per_sm / (std::max<Int>(granules, 1) * shared_granule));
    }
};

// One variant with a value for each of its params.
struct Config {
    bool (*plan)(Scope&, Plan&);  // evaluates the variant's launches, and returns whether they are legal
    const char* variant;
    const char* text;
    Span<Int> params;
    Span<int> images;     // indices into `images`, one for each of the variant's launches
    int summation_order;  // equal for configs that add in the same order; -1 if the config is not batch-invariant
};

// One row of a table. A slot is an index into Scope::values, which begins with the problem.
struct Entry {
    Span<Int> problem;  // with the first size of its range, if it has one
    Int sm_cap;         // the cap that it was tuned under, or 0
    int config;         // an index into Kernel::configs, or -1 for a borrowed config that this kernel cannot run
    bool exact_only;    // its config gave a wrong result at another size
    int range_slot = -1;
    Int range_last = 0;

    // These return the least and the most of a size that the entry serves, and the served size nearest to `size`.
    Int least(int slot) const { return problem[slot]; }
    Int most(int slot) const { return slot == range_slot ? range_last : problem[slot]; }
    Int closest(int slot, Int size) const { return std::clamp(size, least(slot), most(slot)); }
};

// One step of the program that computes a fitted selector's features. `Op` is in the order of Python's OPERATIONS.
enum class Op { constant, column, input, clusters, add, sub, mul, div, floor, ceil, min, max, sqrt, log2, pow, bit_and, bit_or, bit_xor, eq, lt, le, both, either, is_zero, where };

struct Instruction {
    Op op;
    bool per_config;
    int args[3];   // the indices of earlier instructions
    double value;  // a constant, the start of a column, or an input's slot
};

struct FittedConfig {
    int config;  // as in Entry
    bool is_rejected;
    Span<Int> least, most;  // for each of Kernel::size_slots, the limits outside which it is not worth scoring
    Span<std::int16_t> biases;
};

// One variant's configs in a fitted selector, with their features and the first layer of the network.
struct FittedVariant {
    Span<Instruction> program;
    Span<double> columns;  // what depends only on the config
    int standing;          // the instruction that says whether a config is legal, and whether it is considered too
    Span<int> features;
    Span<int> scaling;  // the features' centres, then their scales, least values and most values
    Span<std::int16_t> weights;
    Span<FittedConfig> configs;
};

struct FittedModel {
    Span<Int> least, most;  // the region, for each of Kernel::size_slots
    Int sm_cap;
    double neighbour_distance;  // an entry that is at most this far comes before the model's choice
    Span<FittedVariant> variants;
    Span<std::int16_t> weights, biases, output;
};

// The entries that are searched together: one GPU model's measurements, or its estimates.
struct EntryGroup {
    const char* gpu;
    Int sms;
    bool estimated;
    Span<Entry> entries;
    Span<FittedModel> models;
};

// All that the bundle has for one target and one set of compile-time choices.
struct TargetConfigs {
    Int target;
    Span<Int> choices;
    Span<EntryGroup> groups;
    Span<Span<EntryGroup>> lenders;  // the groups of each similar kernel that it borrows from
    Span<int> fallbacks;             // indices into Kernel::configs
};

struct Kernel {
    const char* name;
    int tensor_count;
    Span<int> choice_slots;
    Span<int> size_slots;      // the sizes that lookup goes by
    Span<int> batch_slots;     // the batch sizes; empty unless the tables are batch-invariant
    void (*describe)(Scope&);  // fills in defaults and layouts, and checks the caller's contract
    Span<Config> configs;
    Span<TargetConfigs> targets;
};
