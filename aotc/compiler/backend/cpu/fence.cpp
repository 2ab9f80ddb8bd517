// An allocator for the check of an artifact, under which a stray access shows at once.
//
// Each block ends at a page that cannot be touched, and starts after another. It is filled with NaN, so a
// read of memory that nothing wrote changes the result. A write to the slack at either end aborts.

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>

namespace {

constexpr size_t ALIGNMENT = 64;
constexpr unsigned char FILL = 0xff;
const size_t PAGE = sysconf(_SC_PAGESIZE);

struct Block {
    unsigned char *start, *end_of_data, *end;
};

// oneDNN frees by address alone, and may do so after the fence is off. So this allocator stays in place.
std::unordered_map<void*, Block> blocks;
std::mutex blocks_lock;
c10::Allocator* const usual = c10::GetCPUAllocator();
bool is_on = false;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

bool is_written(const unsigned char* from, const unsigned char* to) {
    return std::any_of(from, to, [](unsigned char byte) { return byte != FILL; });
}

void* take(size_t bytes) {
    const size_t usable = round_up(bytes, PAGE);
    void* whole = mmap(nullptr, usable + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char* start = static_cast<unsigned char*>(whole) + PAGE;
    if (whole == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
    std::memset(start, FILL, usable);
    unsigned char* data = start + usable - round_up(bytes, ALIGNMENT);
    const std::lock_guard<std::mutex> held(blocks_lock);
    blocks[data] = {start, data + bytes, start + usable};
    return data;
}

void release(void* data) {
    const std::lock_guard<std::mutex> held(blocks_lock);
    const auto found = blocks.find(data);
    if (found == blocks.end()) return usual->raw_deallocate(data);
    const Block block = found->second;
    if (is_written(block.start, static_cast<unsigned char*>(data)) || is_written(block.end_of_data, block.end))
        std::abort();
    munmap(block.start - PAGE, block.end - block.start + 2 * PAGE);
    blocks.erase(found);
}

struct Fenced final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        if (!is_on || !bytes) return usual->allocate(bytes);
        void* data = take(bytes);
        return {data, data, release, c10::Device(c10::kCPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void* to, const void* from, size_t bytes) const override {
        default_copy_data(to, from, bytes);
    }
};

Fenced fenced;

}  // namespace

extern "C" void aotc_fence(bool on) {
    is_on = on;
    c10::SetCPUAllocator(&fenced);
}
