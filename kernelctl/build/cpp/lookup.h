// Lookup offers the configs that a call may run, best first, in the same order as kernelctl.runtime.select does.
// It asks each of `selectors` in turn, and stops at the first candidate that the caller accepts.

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

using Accept = std::function<bool(const Candidate&)>;

// A selector offers its candidates, best first, and returns whether one was accepted. They need not be legal.
using Selector = bool (*)(const Query&, const Accept&);

inline double positive(Int size) { return double(std::max<Int>(size, 1)); }

// Returns whether one of the call's sizes is within `range_slack` of the least and the most that were tuned.
inline bool reaches(const Query& query, int slot, Int least, Int most) {
    const double size = positive(query.call.values[slot]);
    return size * range_slack >= positive(least) && size <= positive(most) * range_slack;
}

inline bool in_tuned_range(const Query& query, const EntryGroup& group) {
    for (const int slot : query.size_slots) {
        Int least = INT64_MAX, most = 0;
        for (const Entry& entry : group.entries) least = std::min(least, entry.least(slot)), most = std::max(most, entry.most(slot));
        if (!reaches(query, slot, least, most)) return false;
    }
    return true;
}

// Returns the first of a group's fitted selectors whose region reaches the call, preferring one with the call's cap.
inline const FittedModel* fitted_for(const Query& query, const EntryGroup& group) {
    const FittedModel* found = nullptr;
    for (const FittedModel& model : group.models) {
        bool inside = true;
        for (std::size_t axis = 0; axis < query.kernel.size_slots.size; ++axis) {
            const int slot = query.kernel.size_slots[axis];
            if (std::count(query.size_slots.begin(), query.size_slots.end(), slot)) inside &= reaches(query, slot, model.least[axis], model.most[axis]);
        }
        if (inside && model.sm_cap == query.sm_cap) return &model;
        if (inside && !found) found = &model;
    }
    return found;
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

// Returns whether the entry was verified at this very problem, apart from any batch size that the query ignores.
inline bool is_verified(const Query& query, const Entry& entry) {
    const Span<int> batch = query.kernel.batch_slots;
    bool verified = is_exact(query, entry);
    for (int slot = 0; slot < int(entry.problem.size); ++slot)
        verified &= serves(query, entry, slot) || std::count(batch.begin(), batch.end(), slot) > 0;
    return verified;
}

// Returns whether any of a group's entries is within a distance of the call. It is much quicker than sorting them.
inline bool has_entry_within(const Query& query, const EntryGroup& group, double limit) {
    for (const Entry& entry : group.entries) {
        const auto is_close = [&](int slot) {
            const double size = positive(query.call.values[slot]);
            return size <= positive(entry.most(slot)) * limit && size * limit >= positive(entry.least(slot));
        };
        // The last sizes are a layer's, which few entries share.
        if (std::all_of(query.size_slots.rbegin(), query.size_slots.rend(), is_close)) return true;
    }
    return false;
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

// Offers an entry. `source` is null for the call's own GPU model, where it depends on whether the entry is exact.
inline bool offer_entry(const Query& query, const Entry* entry, const char* source, const Accept& accept) {
    if (entry->config < 0 || (entry->exact_only && !is_verified(query, *entry))) return false;
    return accept({entry->config, source ? source : is_exact(query, *entry) ? "exact" : "neighbour", entry});
}

// Offers a group's entries for the very problem, the neighbours that were measured to beat its selector, and then that one's configs.
inline bool offer_tuned(const Query& query, const EntryGroup& group, const char* source, const Accept& accept) {
    const FittedModel* model = fitted_for(query, group);
    const double limit = model ? model->neighbour_distance : 0;
    if (has_entry_within(query, group, std::max(limit * (1 + 1e-9), 1.0)))
        for (const Entry* entry : nearest_entries(query, group)) {
            const double far = distance(query, *entry);
            if (far > limit && (far > 1 || entry->sm_cap != query.sm_cap)) break;
            if (offer_entry(query, entry, source, accept)) return true;
        }
    if (!model) return false;
    for (const ScoredConfig& scored : rank_configs(query.kernel, *model, query.call, query.size_slots))
        if (scored.config->config >= 0 && !scored.config->is_rejected && accept({scored.config->config, source ? source : "predicted"})) return true;
    return false;
}

inline bool offer_neighbours(const Query& query, const EntryGroup& group, const char* source, const Accept& accept) {
    for (const Entry* entry : nearest_entries(query, group))
        if (offer_entry(query, entry, source, accept)) return true;
    return false;
}

// Calls `offer` with each group that applies and with its source, until that returns true. This GPU model's measurements come
// first. Other models' follow, the nearest in SM count first and then by how their names begin. The estimates for this model
// and for its target are last.
template <class Offer>
bool offer_groups(const Query& query, Span<EntryGroup> groups, const Offer& offer) {
    const std::string& own = query.call.gpu.name;
    for (const EntryGroup& group : groups)
        if (!group.estimated && own == group.gpu && offer(group, nullptr)) return true;
    std::map<std::pair<std::array<Int, 2>, std::string>, const EntryGroup*> others;
    for (const EntryGroup& group : groups) {
        const std::string name = group.gpu;
        const Int shared_letters = std::mismatch(own.begin(), own.end(), name.begin(), name.end()).first - own.begin();
        if (!group.estimated && name != own) others[{{std::abs(group.sms - query.device_sms), -shared_letters}, name}] = &group;
    }
    for (const auto& other : others)
        if (offer(*other.second, "borrowed")) return true;
    for (const char* gpu : {own.c_str(), strings[query.built.target]})
        for (const EntryGroup& group : groups)
            if (group.estimated && std::strcmp(gpu, group.gpu) == 0 && offer(group, "estimate")) return true;
    return false;
}

// Offers what similar kernels have measured or predict for this very problem on one GPU model.
inline bool offer_borrowed(const Query& query, const char* gpu, const Accept& accept) {
    for (const Span<EntryGroup> lender : query.built.lenders)
        for (const EntryGroup& group : lender)
            if (!group.estimated && std::strcmp(gpu, group.gpu) == 0 && offer_tuned(query, group, "borrowed", accept)) return true;
    return false;
}

// Selects from the kernel's own tables, with what it can borrow ahead of each GPU model's neighbours.
inline bool select_own(const Query& query, const Accept& accept) {
    return offer_groups(query, query.built.groups, [&](const EntryGroup& group, const char* source) {
        return offer_tuned(query, group, source, accept) || offer_borrowed(query, group.gpu, accept) || offer_neighbours(query, group, source, accept);
    });
}

// Selects from the tables of similar kernels.
inline bool select_borrowed(const Query& query, const Accept& accept) {
    if (offer_borrowed(query, query.call.gpu.name.c_str(), accept)) return true;
    const auto offer = [&](const EntryGroup& group, const char*) {
        return offer_tuned(query, group, "borrowed", accept) || offer_neighbours(query, group, "borrowed", accept);
    };
    const Span<Span<EntryGroup>> lenders = query.built.lenders;
    return std::any_of(lenders.begin(), lenders.end(), [&](Span<EntryGroup> lender) { return offer_groups(query, lender, offer); });
}

// Selects the fallbacks, of which one is legal for any size that any config is legal for.
inline bool select_defaults(const Query& query, const Accept& accept) {
    return std::any_of(query.built.fallbacks.begin(), query.built.fallbacks.end(), [&](int config) { return accept({config, "default"}); });
}

constexpr Selector selectors[] = {select_own, select_borrowed, select_defaults};

inline bool ask_selectors(const Query& query, const Accept& accept) {
    return std::any_of(std::begin(selectors), std::end(selectors), [&](Selector selector) { return selector(query, accept); });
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
    Candidate found{-1, nullptr};
    ask_selectors({query.kernel, query.built, probe, other_sizes, query.device_sms, query.sm_cap}, [&](const Candidate& candidate) {
        const Config& config = query.kernel.configs[candidate.config];
        if (Plan plan; config.summation_order >= 0 && evaluate(config, probe, plan)) found = candidate;
        return found.config >= 0;
    });
    return found;
}

// Offers the candidates for a call. Under batch invariance, those are only the ones that add in the probe batch's order.
inline bool look_up(const Query& query, const Accept& accept) {
    if (query.kernel.batch_slots.size == 0) return ask_selectors(query, accept);
    const Candidate anchor = at_probe_batch(query);
    if (anchor.config < 0) return false;
    const Span<Config> configs = query.kernel.configs;
    const auto in_order = [&](const Candidate& each) { return configs[each.config].summation_order == configs[anchor.config].summation_order && accept(each); };
    return ask_selectors(query, in_order) || (!(anchor.entry && anchor.entry->exact_only) && accept({anchor.config, "default"}));
}

// Returns the target whose cubins a GPU gets, as GpuModel.running() in kernelctl.spec.target does.
inline Int target_to_run(const Kernel& kernel, const GpuModel& gpu) {
    const auto merit = [&](Int target) {
        int best = 0;
        for (const TargetConfigs& built : kernel.targets) {
            if (built.target != target) continue;
            best = std::max(best, 1);
            for (const EntryGroup& group : built.groups)  // one that only ranks by cost is no table
                if (!group.estimated || group.entries.size) best = std::max(best, gpu.name == group.gpu ? 3 : 2);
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
