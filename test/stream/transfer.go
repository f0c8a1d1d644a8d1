package stream

import (
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"time"
)

// Digest stands for the bytes of a transfer. Equal digests at both ends mean
// that it arrived whole.
type Digest struct {
	Bytes int64  `json:"bytes"`
	CRC   uint32 `json:"crc"`
}

func (d Digest) String() string { return fmt.Sprintf("%d bytes with CRC %08x", d.Bytes, d.CRC) }

// Write adds p to the digest.
func (d *Digest) Write(p []byte) (int, error) {
	d.Bytes += int64(len(p))
	d.CRC = crc32.Update(d.CRC, crc32.IEEETable, p)
	return len(p), nil
}

// Upload writes bytes that never repeat to w, until it has written limit or ctx
// ends, at no more than rate bytes a second. Zero is no bound for either.
func Upload(ctx context.Context, w io.Writer, limit, rate int64) (Digest, error) {
	const chunkSize = 128 << 10
	var d Digest
	var pace pacer
	if rate > 0 {
		pace.interval = chunkSize * time.Second / time.Duration(rate)
	}
	source := rand.NewChaCha8([32]byte{})
	for chunk := make([]byte, chunkSize); ctx.Err() == nil && (limit == 0 || d.Bytes < limit); {
		if limit > 0 {
			chunk = chunk[:min(chunkSize, limit-d.Bytes)]
		}
		pace.wait()
		_, _ = source.Read(chunk) // It never fails.
		if _, err := io.MultiWriter(w, &d).Write(chunk); err != nil {
			return d, err
		}
	}
	return d, nil
}

// Download reads r to its end.
func Download(r io.Reader) (Digest, error) {
	var d Digest
	_, err := io.Copy(&d, r)
	return d, err
}
