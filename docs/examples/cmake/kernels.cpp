// The one translation unit that holds the cubins and the dispatch code.
#define KERNELS_IMPLEMENTATION
#include "kernelctl.h"
