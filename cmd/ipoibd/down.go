package main

import "github.com/urfave/cli/v2"

func init() { register(20, downCommand) }

func downCommand() *cli.Command {
	return &cli.Command{
		Name:      "down",
		Usage:     "remove an interface and stop its daemon",
		UsageText: "ipoibd down [NAME]",
		Description: `Closes the interface's connections, leaves its groups unless the port is shared,
and removes it. Returns when the name and the adapter are free for another
start.

Example:
  ipoibd down ib0`,
		Flags: []cli.Flag{netnsFlag()},
		Action: func(c *cli.Context) error {
			client, err := findDaemon(c)
			if err != nil {
				return err
			}
			return client.Down(c.Context)
		},
	}
}
