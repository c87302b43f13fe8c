#include "tar.h"

#include <string.h>

/* `count` octal digits and a zero byte, or -1. */
static int64_t octal(const uint8_t *field, int count) {
    int64_t value = 0;
    for (int i = 0; i < count; i++) {
        if (field[i] < '0' || field[i] > '7') return -1;
        value = value * 8 + (field[i] - '0');
    }
    return field[count] ? -1 : value;
}

/* The size that a sound header of this kind states, or -1. */
static int64_t stated_size(const uint8_t *header, size_t length, uint8_t kind) {
    if (length < 512 || header[156] != kind || header[155] != ' ') return -1;
    uint16_t columns[32] = {0}; /* narrow sums, of which the compiler does many at once */
    for (int row = 0; row < 512; row += 32)
        for (int i = 0; i < 32; i++) columns[i] += header[row + i];
    uint32_t sum = 8 * ' ';
    for (int i = 0; i < 32; i++) sum += columns[i];
    for (int i = 148; i < 156; i++) sum -= header[i];
    return sum == octal(header + 148, 6) ? octal(header + 124, 11) : -1;
}

static int is_only_mtime(const uint8_t *record, int64_t size) {
    if (size < 11 || size > 99 || record[0] != '0' + size / 10 || record[1] != '0' + size % 10) return 0;
    for (int i = 9; i < size - 1; i++)
        if (record[i] != '.' && (record[i] < '0' || record[i] > '9')) return 0;
    return !memcmp(record + 2, " mtime=", 7) && record[size - 1] == '\n';
}

int plain_member(const uint8_t *bytes, size_t length, Member *member) {
    size_t at = length >= 1024 && is_only_mtime(bytes + 512, stated_size(bytes, length, 'x')) ? 1024 : 0;
    const uint8_t *header = bytes + at;
    int64_t size = stated_size(header, length - at, '0');
    if (size < 0 || !header[0] || header[345]) return 0;
    const uint8_t *stop = memchr(header, 0, 100);
    uint64_t end = at + 512 + ((size + 511) & ~(int64_t)511);
    *member = (Member){at, stop ? (size_t)(stop - header) : 100, at + 512, (size_t)size, (size_t)end};
    return end <= length && header[member->name_length - 1] != '/';
}
