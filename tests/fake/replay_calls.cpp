// Makes the calls that test_header.py lists on standard input, from several threads and contexts, and prints what
// each one chose and launched.
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "kernelctl.h"

namespace k = engine::kernels;

void fake_use_card(const char* name, int major, int minor, int sms, int max_shared, unsigned long long context);
std::string fake_take_record();
int fake_modules_loaded();

struct Line : std::istringstream {
    using std::istringstream::istringstream;

    std::int64_t number() {
        std::int64_t value;
        return *this >> value, value;
    }

    template <class T>
    void pointer(T*& field) { field = reinterpret_cast<T*>(number()); }
};

template <class Args, class Select, class Launch>
std::string call(const Args& args, Select select, Launch launch, CUstream stream, const k::Options& options) {
    const k::Status status = launch(args, stream, options);
    if (!status.ok()) return "error " + std::to_string(int(status.code)) + " " + std::to_string(status.result) + " " + status.message;
    k::Selection chosen;
    if (!select(args, chosen, options).ok()) return "select failed";
    return std::string(chosen.source) + " " + chosen.variant + " " + chosen.config + fake_take_record();
}

std::string run(Line line) {
    std::string card, kernel;
    std::getline(line, card, ':');
    const int major = line.number(), minor = line.number(), sms = line.number(), max_shared = line.number();
    fake_use_card(card.c_str(), major, minor, sms, max_shared, line.number());
    line >> kernel;
    if (kernel == "preload") return k::preload().ok() ? "ok" : "failed";
    if (kernel == "loaded") return std::to_string(fake_modules_loaded());

    const CUstream stream = CUstream(line.number());
    k::Options options;
    options.sms = line.number(), line.pointer(options.workspace), options.workspace_bytes = line.number();
    if (kernel == "gemm") {
        k::gemm_args args;
        args.batch = line.number(), args.m = line.number(), args.n = line.number(), args.k = line.number();
        args.dtype = k::gemm_dtype(line.number()), args.layout = k::gemm_layout(line.number());
        line.pointer(args.a), args.a_stride0 = line.number(), args.a_stride1 = line.number(), args.a_stride2 = line.number();
        line.pointer(args.b), args.b_stride0 = line.number(), args.b_stride1 = line.number(), args.b_stride2 = line.number();
        line.pointer(args.d), args.d_stride0 = line.number(), args.d_stride1 = line.number();
        return call(args, k::gemm_select, k::gemm, stream, options);
    }
    k::row_sums_args args;
    args.m = line.number(), args.n = line.number(), args.biased = line.number();
    line.pointer(args.x), args.x_stride0 = line.number();
    line.pointer(args.weights), line.pointer(args.bias), line.pointer(args.sums), line >> args.alpha;
    return call(args, k::row_sums_select, k::row_sums, stream, options);
}

int main(int, char** arguments) {
    std::vector<std::string> lines;
    for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
    const std::size_t count = std::stoi(arguments[1]);
    std::vector<std::thread> threads;
    for (std::size_t first = 0; first < count; ++first)
        threads.emplace_back([&, first] {
            for (std::size_t i = first; i < lines.size(); i += count) lines[i] = run(Line(lines[i]));
        });
    for (std::thread& thread : threads) thread.join();
    for (const std::string& line : lines) std::cout << line << "\n";
}
