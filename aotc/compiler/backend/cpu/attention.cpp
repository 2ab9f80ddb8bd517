// Float32 attention over the paged KV store. `layers/attention/cpu_backend.py` calls it.
#include <new>

#include "attend_rows.h"
#include "attend_tiles.h"

using namespace aotc;

// Writes `k` and `v` to the store, then attends. `sinks` may be null. Returns false if memory ran out.
extern "C" bool aotc_attend(const void* layer_at, const void* batch_at, const float* q, const float* k,
                            const float* v, const float* sinks, float* out) try {
    const Layer& layer = *(const Layer*)layer_at;
    const Batch& batch = *(const Batch*)batch_at;
    write_rows(layer, batch, k, v);
    std::vector<int64_t> rows;
    std::vector<Prompt> prompts;
    for (int64_t first = 0, stop = 0; first < batch.rows; first = stop) {
        while (stop < batch.rows && batch.slots[stop] == batch.slots[first]) stop++;
        // A tile takes as long however few of its lanes hold a query.
        if (stop - first > 1 && (stop - first) * layer.group() >= TILE / 2)
            prompts.push_back({first, stop - first});
        else
            for (int64_t row = first; row < stop; row++) rows.push_back(row);
    }
    if (!rows.empty()) attend_rows<float>(layer, batch, rows, q, sinks, out);
    if (!prompts.empty()) attend_tiles(layer, batch, prompts, q, sinks, out);
    return true;
} catch (const std::bad_alloc&) {
    return false;
}
