package main

import (
	"github.com/urfave/cli/v2"

	"ipoibd/internal/control"
)

func init() { register(90, flushCommand) }

func flushCommand() *cli.Command {
	return &cli.Command{
		Name:      "flush",
		Usage:     "forget an interface's neighbours",
		UsageText: "ipoibd flush [NAME]",
		Description: `Does what "ip neigh flush" does for a kernel interface. Each address is
resolved again when it is next used.

Example:
  ipoibd flush ib0`,
		Flags: []cli.Flag{netnsFlag()},
		Action: func(c *cli.Context) error {
			client, err := findDaemon(c)
			if err != nil {
				return err
			}
			_, err = control.Flush.Do(c.Context, client, control.None{})
			return err
		},
	}
}
