// Which configs a call may run, best first, as runtime/lookup.py orders them.

struct Option {
    int config;
    const char* source;
};

inline void add_nearest(const std::vector<int>& selectors, const Shelf& shelf, const Scope& s, Int cap, std::vector<Option>& options) {
    const auto size = [](Int value) { return double(std::max<Int>(value, 1)); };
    for (const int slot : selectors) {
        double least = HUGE_VAL, most = 0;
        for (const Entry& entry : shelf.entries)
            least = std::min(least, size(entry.least(slot))), most = std::max(most, size(entry.most(slot)));
        if (size(s.values[slot]) * range_slack < least || size(s.values[slot]) > most * range_slack) return;
    }
    std::vector<std::tuple<double, bool, bool, const Entry*>> ranked;
    for (const Entry& entry : shelf.entries) {
        double distance = 1;
        for (const int slot : selectors) {
            const double wanted = size(s.values[slot]), own = size(entry.closest(slot, s.values[slot]));
            distance *= own >= wanted ? own / wanted : (wanted / own) * (wanted / own);
        }
        bool differs = false;
        for (int slot = 0; slot < int(entry.problem.size()); ++slot) differs |= entry.closest(slot, s.values[slot]) != s.values[slot];
        ranked.emplace_back(distance, entry.sms != cap, differs, &entry);
    }
    std::sort(ranked.begin(), ranked.end());
    for (const auto& rank : ranked) {
        const Entry& entry = *std::get<const Entry*>(rank);
        bool exact = entry.sms == cap;
        for (const int slot : selectors) exact &= entry.closest(slot, s.values[slot]) == s.values[slot];
        options.push_back({entry.config, shelf.estimated ? "estimate" : s.gpu.name != shelf.gpu ? "borrowed" : exact ? "exact" : "neighbour"});
    }
}

inline std::vector<Option> options_for(const std::vector<int>& selectors, const Coverage& covered, const Scope& s, Int sms, Int cap) {
    std::vector<std::tuple<bool, bool, Int, std::string, const Shelf*>> shelves;
    for (const Shelf& shelf : covered.shelves)
        if (!shelf.estimated || s.gpu.name == shelf.gpu || std::strcmp(words[covered.target], shelf.gpu) == 0)
            shelves.emplace_back(shelf.estimated, s.gpu.name != shelf.gpu, std::abs(shelf.sms - sms), shelf.gpu, &shelf);
    std::sort(shelves.begin(), shelves.end());
    std::vector<Option> options;
    for (const auto& shelf : shelves) add_nearest(selectors, *std::get<const Shelf*>(shelf), s, cap, options);
    for (const int config : covered.fallbacks) options.push_back({config, "default"});
    return options;
}

inline Status find_coverage(const Kernel& kernel, const Scope& s, const Coverage*& found) {
    std::string built;
    bool has_target = false;
    for (const Coverage& covered : kernel.coverage) {
        if (built.find(words[covered.target]) == built.npos) built += std::string(" ") + words[covered.target];
        bool matches = covered.target == s.gpu.target;
        has_target |= matches;
        for (std::size_t i = 0; i < kernel.choices.size(); ++i) matches &= covered.choices[i] == s.values[kernel.choices[i]];
        if (matches) return found = &covered, Status{};
    }
    const std::string name = kernel.name;
    if (has_target) return failure(Code::not_in_bundle, name + ": add these compile-time choices with `kernelctl build --workload`");
    return failure(Code::wrong_gpu, name + " is built for" + built + ", and this GPU is " + s.gpu.architecture);
}

inline bool fits(const Config& config, const Plan& plan, Scope& s) {
    for (const Step& step : plan.steps) {
        const Image& image = images[config.images[step.launch]];
        s.require(step.threads() <= image.max_threads && step.shared + image.static_shared <= s.gpu.max_shared &&
                  (image.cluster[0] == 0 || image.cluster == step.cluster), "the launch does not fit the compiled kernel");
    }
    return !s.refusal;
}

inline bool evaluate(const Config& config, Scope& s, Plan& plan) {
    s.params = config.params.data(), s.undefined = false, s.refusal = nullptr;
    plan = {};
    return config.plan(s, plan) && s.require(!plan.steps.empty(), "no launch's condition holds");
}

// Keeps the options that add in the order that this call would with a batch of `probe_batch`.
inline void hold_order(const Kernel& kernel, const Coverage& covered, Scope probe, Int sms, Int cap, std::vector<Option>& options) {
    std::vector<int> others = kernel.selectors;
    for (const int slot : kernel.batch) {
        probe.values[slot] = probe_batch;
        others.erase(std::remove(others.begin(), others.end(), slot), others.end());
    }
    for (const Option& anchor : options_for(others, covered, probe, sms, cap)) {
        const int order = kernel.configs[anchor.config].order;
        if (Plan plan; order < 0 || !evaluate(kernel.configs[anchor.config], probe, plan)) continue;
        const auto reorders = [&](const Option& option) { return kernel.configs[option.config].order != order; };
        options.erase(std::remove_if(options.begin(), options.end(), reorders), options.end());
        return options.push_back({anchor.config, "default"});
    }
    options.clear();
}
