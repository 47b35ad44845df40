// Prints the transpose's config for each line of standard input: a card's name, its SMs, a cap on SMs, M and N.
#include <iostream>
#include <string>

#include "kernelctl.h"

void fake_use_card(const char* name, int major, int minor, int sms, int max_shared, unsigned long long context);

int main() {
    kernelctl::transpose_args args;
    kernelctl::Options options;
    std::string card;
    for (int sms; std::getline(std::cin >> std::ws, card, ':') >> sms >> options.sms >> args.m >> args.n;) {
        fake_use_card(card.c_str(), 9, 0, sms, 232448, sms);
        kernelctl::Selection chosen;
        if (!kernelctl::transpose_select(args, chosen, options).ok()) return 1;
        std::cout << chosen.source << " " << chosen.config << "\n";
    }
}
