// AMX (Sapphire Rapids and later): the VNNI set, with int8 and bfloat16 products on tiles (see matmul_tiles.h).
#pragma once

#include "avx512_vnni.h"

#define OUTRIDER_TILES
