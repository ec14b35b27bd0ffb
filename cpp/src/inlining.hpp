#pragma once

// For the few functions that run on every step, where calls cost as much as the work. FLATTEN
// inlines all that a function calls, and NOINLINE keeps a rare path out of a common one.
#if defined(__GNUC__)
#define PACELINE_FLATTEN __attribute__((flatten))
#define PACELINE_NOINLINE __attribute__((noinline))
#else
#define PACELINE_FLATTEN
#define PACELINE_NOINLINE
#endif
