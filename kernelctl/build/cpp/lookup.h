// Lookup lists the configs that a call may run, best first, in the same order as kernelctl.runtime.select does.
// It asks each of `selectors` in turn. The caller runs the first candidate that is legal.

// What a selector is asked about.
struct Query {
    const Kernel& kernel;
    const TargetConfigs& built;   // for this GPU's target and the call's compile-time choices
    const Scope& call;
    std::vector<int> size_slots;  // the sizes to go by
    Int device_sms;               // before the cap
    Int sm_cap;                   // 0 if there is none
};

struct Candidate {
    int config;                    // an index into Kernel::configs
    const char* source;            // as in Selection
    const Entry* entry = nullptr;  // the table's row that names the config, if one does
};

using Candidates = std::vector<Candidate>;

// A selector appends its candidates, best first. They need not be legal.
using Selector = void (*)(const Query&, Candidates&);

inline double positive(Int size) { return double(std::max<Int>(size, 1)); }

// Returns whether each of the call's sizes is within `range_slack` of those that the group was tuned for.
inline bool in_tuned_range(const Query& query, const EntryGroup& group) {
    for (const int slot : query.size_slots) {
        double least = HUGE_VAL, most = 0;
        for (const Entry& entry : group.entries)
            least = std::min(least, positive(entry.least(slot))), most = std::max(most, positive(entry.most(slot)));
        const double size = positive(query.call.values[slot]);
        if (size * range_slack < least || size > most * range_slack) return false;
    }
    return true;
}

// Returns the product of the sizes' ratios, each squared where the tuned size is the smaller.
inline double distance(const Query& query, const Entry& entry) {
    double product = 1;
    for (const int slot : query.size_slots) {
        const double wanted = positive(query.call.values[slot]), tuned = positive(entry.closest(slot, query.call.values[slot]));
        product *= tuned >= wanted ? tuned / wanted : (wanted / tuned) * (wanted / tuned);
    }
    return product;
}

inline bool serves(const Query& query, const Entry& entry, int slot) {
    return entry.closest(slot, query.call.values[slot]) == query.call.values[slot];
}

inline bool is_exact(const Query& query, const Entry& entry) {
    bool exact = entry.sm_cap == query.sm_cap;
    for (const int slot : query.size_slots) exact &= serves(query, entry, slot);
    return exact;
}

// Returns a group's entries, nearest first, or none if the call is outside the tuned range.
// A tie goes to an entry with the call's cap, then to one with all of the call's values, then to the earlier.
inline std::vector<const Entry*> nearest_entries(const Query& query, const EntryGroup& group) {
    if (!in_tuned_range(query, group)) return {};
    std::vector<std::tuple<double, bool, bool, const Entry*>> ranked;
    for (const Entry& entry : group.entries) {
        bool differs = false;
        for (int slot = 0; slot < int(entry.problem.size); ++slot) differs |= !serves(query, entry, slot);
        ranked.emplace_back(distance(query, entry), entry.sm_cap != query.sm_cap, differs, &entry);
    }
    std::sort(ranked.begin(), ranked.end());
    std::vector<const Entry*> entries;
    for (const auto& rank : ranked) entries.push_back(std::get<const Entry*>(rank));
    return entries;
}

// Selects from the entries that were measured on this GPU model.
inline void select_measured(const Query& query, Candidates& found) {
    for (const EntryGroup& group : query.built.groups)
        if (!group.estimated && query.call.gpu.name == group.gpu)
            for (const Entry* entry : nearest_entries(query, group))
                found.push_back({entry->config, is_exact(query, *entry) ? "exact" : "neighbour", entry});
}

// Selects from the entries that were measured on other models of this target, the nearest in SM count first.
inline void select_borrowed(const Query& query, Candidates& found) {
    std::map<std::pair<Int, std::string>, const EntryGroup*> donors;
    for (const EntryGroup& group : query.built.groups)
        if (!group.estimated && query.call.gpu.name != group.gpu) donors[{std::abs(group.sms - query.device_sms), group.gpu}] = &group;
    for (const auto& donor : donors)
        for (const Entry* entry : nearest_entries(query, *donor.second)) found.push_back({entry->config, "borrowed", entry});
}

// Selects from the estimates for this GPU model, and then from those for its target.
inline void select_estimated(const Query& query, Candidates& found) {
    for (const char* gpu : {query.call.gpu.name.c_str(), strings[query.built.target]})
        for (const EntryGroup& group : query.built.groups)
            if (group.estimated && std::strcmp(gpu, group.gpu) == 0)
                for (const Entry* entry : nearest_entries(query, group)) found.push_back({entry->config, "estimate", entry});
}

// Selects the fallbacks, of which one is legal for any size that any config is legal for.
inline void select_defaults(const Query& query, Candidates& found) {
    for (const int config : query.built.fallbacks) found.push_back({config, "default"});
}

constexpr Selector selectors[] = {select_measured, select_borrowed, select_estimated, select_defaults};

// Returns whether the entry was verified at this very problem, apart from any batch size that the query ignores.
inline bool is_verified(const Query& query, const Entry& entry) {
    const Span<int> batch = query.kernel.batch_slots;
    bool verified = is_exact(query, entry);
    for (int slot = 0; slot < int(entry.problem.size); ++slot)
        verified &= serves(query, entry, slot) || std::count(batch.begin(), batch.end(), slot) > 0;
    return verified;
}

// Returns what the selectors offer, in order, without the configs that may be wrong for this call.
inline Candidates ask_selectors(const Query& query) {
    Candidates found;
    for (const Selector selector : selectors) selector(query, found);
    const auto may_be_wrong = [&](const Candidate& each) { return each.entry && each.entry->exact_only && !is_verified(query, *each.entry); };
    found.erase(std::remove_if(found.begin(), found.end(), may_be_wrong), found.end());
    return found;
}

// Evaluates a config for a call, and returns whether it is legal. If it is not, `s.refusal` says why.
inline bool evaluate(const Config& config, Scope& s, Plan& plan) {
    s.params = config.params.data, s.images = config.images.data, s.undefined = false, s.refusal = nullptr;
    plan = {};
    return config.plan(s, plan) && s.require(!plan.launches.empty(), "no launch's condition holds");
}

// Returns the batch-invariant candidate that the call would run with a batch of `probe_batch`; its config is -1 if none.
// Nothing that this choice rests on depends on the real batch.
inline Candidate at_probe_batch(const Query& query) {
    Scope probe = query.call;
    std::vector<int> other_sizes = query.size_slots;
    for (const int slot : query.kernel.batch_slots) {
        probe.values[slot] = probe_batch;
        other_sizes.erase(std::remove(other_sizes.begin(), other_sizes.end(), slot), other_sizes.end());
    }
    for (const Candidate& candidate : ask_selectors({query.kernel, query.built, probe, other_sizes, query.device_sms, query.sm_cap})) {
        const Config& config = query.kernel.configs[candidate.config];
        if (Plan plan; config.summation_order >= 0 && evaluate(config, probe, plan)) return candidate;
    }
    return {-1, nullptr};
}

// Returns the candidates for a call. Under batch invariance, only those that add in the probe batch's order remain.
inline Candidates look_up(const Query& query) {
    if (query.kernel.batch_slots.size == 0) return ask_selectors(query);
    const Candidate anchor = at_probe_batch(query);
    if (anchor.config < 0) return {};
    const Span<Config> configs = query.kernel.configs;
    Candidates found;
    for (const Candidate& candidate : ask_selectors(query))
        if (configs[candidate.config].summation_order == configs[anchor.config].summation_order) found.push_back(candidate);
    if (!anchor.entry || !anchor.entry->exact_only) found.push_back({anchor.config, "default"});
    return found;
}

// Returns the target whose cubins a GPU gets, as GpuModel.running() in kernelctl.spec.target does.
inline Int target_to_run(const Kernel& kernel, const GpuModel& gpu) {
    const auto merit = [&](Int target) {
        int best = 0;
        for (const TargetConfigs& built : kernel.targets) {
            if (built.target != target) continue;
            best = std::max(best, 1);
            for (const EntryGroup& group : built.groups) best = std::max(best, gpu.name == group.gpu ? 3 : 2);
        }
        return best;
    };
    return merit(gpu.also_runs) > merit(gpu.target) ? gpu.also_runs : gpu.target;
}

// Finds what the bundle has for this GPU's target and the call's compile-time choices.
inline Status find_target_configs(const Kernel& kernel, const Scope& s, const TargetConfigs*& found) {
    std::string built_targets;
    bool has_target = false;
    for (const TargetConfigs& built : kernel.targets) {
        if (built_targets.find(strings[built.target]) == built_targets.npos) built_targets += std::string(" ") + strings[built.target];
        bool matches = built.target == s.gpu.target;
        has_target |= matches;
        for (std::size_t i = 0; i < kernel.choice_slots.size; ++i) matches &= built.choices[i] == s.values[kernel.choice_slots[i]];
        if (matches) return found = &built, Status{};
    }
    const std::string name = kernel.name;
    if (has_target) return failure(Code::not_in_bundle, name + ": add these compile-time choices with `kernelctl build --workload`");
    return failure(Code::wrong_gpu, name + " is built for" + built_targets + ", and this GPU is " + s.gpu.architecture);
}
