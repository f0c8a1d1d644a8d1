// Build-releases builds each release's programs into a folder, for test/netns to
// find through $IPOIBD_RELEASES. Run it at the top of the tree.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"ipoibd/test/promises"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: build-releases FOLDER")
	}
	folder, err := filepath.Abs(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for _, release := range promises.Releases {
		if err := release.Build(".", release.In(folder)); errors.Is(err, promises.ErrNoHistory) {
			fmt.Println("NOT RUN:", err)
		} else if err != nil {
			log.Fatal(err)
		}
	}
}
