// These types take a call's values to a plan, as kernelctl.spec.plan does. The generated functions fill them in.

struct Context;

// What a plan may know of the GPU.
struct GpuModel {
    std::string name, architecture;
    Int target = -1, also_runs = -1;  // an sm86 card also runs the cubins of sm80
    Int sms = 0, max_shared = 0;
    Int clusters[8] = {};  // how many fit at once, by size

    Int resident_clusters(Int size) const { return size >= 1 && size <= 8 ? clusters[size - 1] : 0; }

    // Returns the part of the GPU that has `cap` SMs. A cap of 0 is the whole.
    GpuModel capped(Int cap) const {
        GpuModel part = *this;
        if (cap == 0) return part;
        part.sms = cap;
        for (Int i = 0; i < 8; ++i) part.clusters[i] = std::min(clusters[i], cap / (i + 1));
        return part;
    }
};

// What expressions can read. `values` has the problem, and then each tensor's alignment and strides.
struct Scope : Arithmetic {
    std::vector<Int> values;
    std::vector<TensorLayout> tensors;
    GpuModel gpu;
    const Int* params = nullptr;
    const int* images = nullptr;  // of the config's launches
    Int resident_blocks = 0;
    bool has_output = false;
    bool needs_pointers = false;  // false for a query, which may leave them null
    const char* refusal = nullptr;

    // Keeps the first reason to refuse the call, and returns whether there is none.
    bool require(bool condition, const char* message) {
        if (!refusal && (undefined || !condition)) refusal = undefined ? "an expression overflows or divides by zero" : message;
        return !refusal;
    }

    // Checks a tensor, fills in its strides and records its layout.
    // `slot` is that of its alignment, and its strides follow. `strides` has the declared ones, or `unset`.
    void tensor(int index, int slot, const char* name, Int type, Int align, bool written, std::initializer_list<Int> shape,
                std::initializer_list<Int> strides, const char* message) {
        const Int size = element_types[type].size;
        std::vector<Axis> axes(shape.size());
        Int dense = 1, count = 1, span = 1;
        for (const Int extent : shape) count = mul(count, extent);
        for (std::size_t axis = shape.size(); axis-- > 0;) {
            const Int extent = shape.begin()[axis], declared = strides.begin()[axis];
            const Int nominal = declared == unset ? dense : declared;
            Int& stride = values[slot + 1 + axis];
            if (stride == unset || extent <= 1 || count == 0) stride = nominal;
            require(extent >= 0 && stride >= 0, message);
            dense = std::max(dense, mul(nominal, extent));
            span = add(span, mul(extent - 1, stride));
            axes[axis] = {extent, extent > 1 ? mul(stride, size) : 0};
        }
        if (count != 0 && needs_pointers) require(values[slot] != 0, message);
        if (count == 0 || values[slot] == 0) values[slot] = 256;
        TensorLayout& layout = tensors[index];
        layout = {name, true, written, type, size, count ? mul(span, size) : 0, values[slot], std::move(axes)};
        if (require(values[slot] >= std::max(align, size) && layout.bytes < Int(1) << 60, message) && written)
            require(!overlaps_itself(layout), message);
        has_output |= written && count != 0;
    }

    // Gives a tensor whose `when` is false the values that expressions expect.
    void absent_tensor(int slot, int rank) {
        values[slot] = 256;
        std::fill_n(values.begin() + slot + 1, rank, 0);
    }
};

// A TMA descriptor among a launch's arguments. It is encoded at each call, since it holds an address.
struct TensorMapArg {
    int offset, buffer;
    CUtensorMapDataType type;
    cuuint32_t rank;
    cuuint64_t extents[5], strides[5];
    cuuint32_t box[5];
    CUtensorMapSwizzle swizzle;
    CUtensorMapL2promotion promotion;
};

// A float of 16 bits, rounded to the nearest with ties to even, as kernelctl.spec.scalar_types does it.
template <int exponent_bits>
struct NarrowFloat {
    std::uint16_t bits = 0x7fff;

    explicit NarrowFloat(double value) {
        constexpr int fraction_bits = 15 - exponent_bits, least_exponent = 2 - (1 << (exponent_bits - 1));
        constexpr int infinity = ((1 << exponent_bits) - 1) << fraction_bits;
        if (std::isnan(value)) return;
        int magnitude = value == 0 ? 0 : infinity;
        if (value != 0 && std::isfinite(value)) {
            const int exponent = std::max(std::ilogb(value), least_exponent);
            const int significand = int(std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent)));
            magnitude = std::min(((exponent - least_exponent) << fraction_bits) + significand, infinity);
        }
        bits = std::uint16_t(magnitude | (std::signbit(value) ? 0x8000 : 0));
    }
};

// The value of a run-time scalar. A float has no `integer`.
struct ScalarValue {
    double real;
    Int integer;
};

// Writes a run-time scalar among a launch's arguments, as the type that the kernel takes.
template <class Value>
void store_scalar(unsigned char* place, const ScalarValue& scalar) {
    const Value value = std::is_integral_v<Value> ? Value(scalar.integer) : Value(scalar.real);
    std::memcpy(place, &value, sizeof value);
}

// One evaluated launch. `fixed` has its arguments' bytes, less the pointers, scalars and maps that each call adds.
struct PlannedLaunch {
    struct Pointer { int offset, buffer; };
    struct Scalar { int offset, index; void (*store)(unsigned char*, const ScalarValue&); };
    struct Constant { const char* symbol; int tensor; std::size_t bytes; };

    int index;  // among the variant's launches
    std::array<Int, 3> grid, block, cluster;
    Int shared;
    bool pdl;
    bool cooperative;
    std::vector<int> starts;  // each argument's offset, and then where the last one ends
    std::vector<unsigned char> fixed = {};
    std::vector<Pointer> pointers = {};
    std::vector<Scalar> scalars = {};
    std::vector<TensorMapArg> maps = {};
    std::vector<Constant> constants = {};
    int image = 0;  // an index into `images`
    CUfunction function = nullptr;

    Int threads() const { return block[0] * block[1] * block[2]; }
    Int cluster_size() const { return cluster[0] * cluster[1] * cluster[2]; }

    // Returns whether the grid, block and cluster fit the GPU.
    bool check_geometry(Scope& s) {
        fixed.resize(starts.back());
        const Int max_grid[] = {INT32_MAX, 65535, 65535}, max_block[] = {1024, 1024, 64};
        for (int i = 0; i < 3; ++i)
            s.require(grid[i] >= 1 && grid[i] <= max_grid[i] && block[i] >= 1 && block[i] <= max_block[i] &&
                      cluster[i] >= 1 && cluster[i] <= 8 && grid[i] % cluster[i] == 0, "the launch is outside the GPU's limits");
        return !s.refusal && s.require(threads() <= 1024 && shared >= 0 && shared <= s.gpu.max_shared &&
                                       s.gpu.resident_clusters(cluster_size()) > 0, "the launch does not fit the GPU");
    }

    template <class Value>
    void put(int offset, Value value) { std::memcpy(&fixed[offset], &value, sizeof value); }

    template <class Value>
    void put_integer(Scope& s, int offset, Int value) {
        s.require(Int(Value(value)) == value && (value >= 0 || std::is_signed_v<Value>), "an argument does not fit its type");
        put(offset, Value(value));
    }

    // Checks and adds a tensor map. Dimensions come outermost first, and the driver wants them the other way round.
    void put_map(Scope& s, int offset, int buffer, Int type, std::initializer_list<Int> shape, std::initializer_list<Int> strides,
                 std::initializer_list<Int> box, Int swizzle, int promotion) {
        const Int size = element_types[type].size;
        TensorMapArg map{offset, buffer, element_types[type].code, cuuint32_t(shape.size()), {}, {}, {}, {},
                     CUtensorMapL2promotion(promotion)};
        bool legal = size <= 8 && (swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128);
        if (buffer < int(s.tensors.size())) legal = legal && s.tensors[buffer].align >= 16;
        for (std::size_t i = 0; i < shape.size(); ++i) {
            const std::size_t axis = shape.size() - 1 - i;
            const Int extent = shape.begin()[axis], stride = s.mul(strides.begin()[axis], size), side = box.begin()[axis];
            legal = legal && extent >= 1 && extent <= Int(1) << 32 && side >= 1 && side <= 256;
            if (i == 0) legal = legal && stride == size && side * size % 16 == 0 && (swizzle == 0 || swizzle >= side * size);
            if (i > 0) legal = legal && stride >= 0 && stride < Int(1) << 40 && stride % 16 == 0, map.strides[i - 1] = stride;
            map.extents[i] = extent, map.box[i] = cuuint32_t(side);
        }
        map.swizzle = CUtensorMapSwizzle(swizzle == 128 ? 3 : swizzle == 64 ? 2 : swizzle == 32);
        s.require(legal, "a tensor's size, strides or alignment do not suit TMA");
        maps.push_back(map);
    }
};

enum class WorkspaceKind { scratch, zeroed, self_resetting };

// A config evaluated for one call: its launches, and the regions of its workspace.
struct Plan {
    struct Region { WorkspaceKind kind; Int offset, size; };
    struct UnusedRows { int tensor; Int offset, size; };  // of partial sums

    std::vector<PlannedLaunch> launches;
    std::vector<Region> regions;
    std::vector<UnusedRows> unused_rows;
    Int counter_end = 0, scratch_end = counter_bytes;
    Int reset_bytes = 0;
    Selection selection;
    std::vector<TensorLayout> tensors;
    Context* context = nullptr;  // the one that its cubins are loaded into
    bool has_constants = false;

    // Notes that the config writes only the first `rows` of an output of partial sums, so that a call zeroes the rest.
    void write_rows(Scope& s, int tensor, Int rows) {
        const TensorLayout& layout = s.tensors[tensor];
        if (!s.require(rows >= 0, "an output cannot have fewer than 0 rows") || layout.bytes == 0) return;
        const Int written = layout.bytes / layout.axes[0].extent * rows;
        if (written < layout.bytes) unused_rows.push_back({tensor, written, layout.bytes - written});
    }

    // Adds a region. Self-resetting ones go in the first `counter_bytes`, which nothing else ever uses.
    void add_region(Scope& s, WorkspaceKind kind, Int size) {
        Int& end = kind == WorkspaceKind::self_resetting ? counter_end : scratch_end;
        if (!s.require(size >= 0 && size < Int(1) << 48, "a workspace's size is out of range")) return;
        regions.push_back({kind, end, size});
        if (size == 0) return;
        if (kind == WorkspaceKind::self_resetting) reset_bytes = end + size;
        selection.workspace_bytes = std::max<std::size_t>({selection.workspace_bytes, counter_bytes, std::size_t(end + size)});
        end += s.round_up(size, 256);
        s.require(counter_end <= counter_bytes, "the self-resetting workspaces are too large");
    }
};
