package shardwright

import (
	"hash/crc32"
	"strings"
)

const slots = 16384

var crc16Table = func() (table [256]uint16) {
	for i := range table {
		crc := uint16(i) << 8
		for range 8 {
			crc = crc<<1 ^ crc>>15*0x1021
		}
		table[i] = crc
	}
	return table
}()

// ShardOfKey returns the shard of key in a map of that many shards. If the key has text between a "{" and the next "}",
// only that counts.
func ShardOfKey(key string, shards int) int {
	if _, rest, ok := strings.Cut(key, "{"); ok {
		if tag, _, ok := strings.Cut(rest, "}"); ok && tag != "" {
			key = tag
		}
	}
	if shards <= slots {
		var crc uint16
		for i := range len(key) {
			crc = crc<<8 ^ crc16Table[byte(crc>>8)^key[i]]
		}
		return int(crc) % slots * shards / slots
	}
	// crc32.ChecksumIEEE would copy the key to the heap.
	crc := ^uint32(0)
	for i := range len(key) {
		crc = crc>>8 ^ crc32.IEEETable[byte(crc)^key[i]]
	}
	return int(uint64(^crc) * uint64(shards) >> 32)
}
