package main

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func variants(f func(name string)) {
	have := simd
	defer func() { simd = have }()
	if have {
		f("avx2")
	}
	simd = false
	f("go")
}

func TestSumAndCRC(t *testing.T) {
	buf := make([]byte, 4200)
	_, _ = rand.NewChaCha8([32]byte{}).Read(buf)
	variants(func(name string) {
		for n := range buf {
			b, want := buf[n:], uint32(n)
			for i, v := range b {
				want += uint32(v) << (8 * (1 - i%2))
				want = want>>16 + want&0xffff
			}
			if got := sum(b, uint32(n)); got != uint16(want) {
				t.Fatalf("%s: sum of %d bytes = %#x, want %#x", name, len(b), got, want)
			}
			if crcUpdate(uint32(n), b) != crc32.Update(uint32(n), crc32.IEEETable, b) {
				t.Fatalf("%s: wrong CRC of %d bytes", name, len(b))
			}
		}
	})
}
