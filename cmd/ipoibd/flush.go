package main

import "github.com/urfave/cli/v2"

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
			return client.Flush(c.Context)
		},
	}
}
