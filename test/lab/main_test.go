//go:build lab

package lab

import (
	"fmt"
	"os"
	"testing"
)

func TestMain(m *testing.M) {
	if device := os.Getenv(probeVariable); device != "" {
		fmt.Println(probe(device))
		return
	}
	os.Exit(Main(m))
}
