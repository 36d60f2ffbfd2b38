// Records which lanes have written each byte since the log was last cleared. Clearing takes constant time.
#pragma once
#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

class WriteLog {
    static constexpr uint64_t WORD_BYTES = 8;

    struct Entry {
        uint64_t word;        // the address divided by WORD_BYTES
        uint64_t generation;  // the slot is empty unless this is the log's
        uint32_t writer_masks[WORD_BYTES];
    };

    std::vector<Entry> slots = std::vector<Entry>(64);  // open addressing, at most half full; a power of two
    uint64_t generation = 1, entry_count = 0;

    Entry& find_slot(uint64_t word) {
        for (uint64_t index = word * 0x9E3779B97F4A7C15 >> 32;; index++) {
            Entry& slot = slots[index & (slots.size() - 1)];
            if (slot.generation != generation || slot.word == word) return slot;
        }
    }

    Entry& find_or_insert(uint64_t word) {
        if (2 * entry_count >= slots.size()) {
            for (const Entry& entry : std::exchange(slots, std::vector<Entry>(4 * slots.size()))) {
                if (entry.generation == generation) find_slot(entry.word) = entry;
            }
        }
        Entry& slot = find_slot(word);
        if (slot.generation != generation) slot = {word, generation, {}}, entry_count++;
        return slot;
    }

public:
    void clear() { generation++, entry_count = 0; }

    // Here and below, `size` is a power of two and `pointer` is aligned to it.
    void record(const char* pointer, uint64_t size, uint32_t lane_mask) {
        for (uint64_t address = uint64_t(pointer); address < uint64_t(pointer) + size; address += WORD_BYTES) {
            uint32_t* masks = find_or_insert(address / WORD_BYTES).writer_masks + address % WORD_BYTES;
            for (uint64_t byte = 0; byte < std::min(size, WORD_BYTES); byte++) masks[byte] |= lane_mask;
        }
    }

    // Whether some byte has been written, but by no lane in `lane_mask`.
    bool is_written_by_others(const char* pointer, uint64_t size, uint32_t lane_mask) {
        if (!entry_count) return false;
        for (uint64_t address = uint64_t(pointer); address < uint64_t(pointer) + size; address += WORD_BYTES) {
            const Entry& entry = find_slot(address / WORD_BYTES);
            if (entry.generation != generation) continue;
            const uint32_t* masks = entry.writer_masks + address % WORD_BYTES;
            for (uint64_t byte = 0; byte < std::min(size, WORD_BYTES); byte++) {
                if (masks[byte] && !(masks[byte] & lane_mask)) return true;
            }
        }
        return false;
    }
};
