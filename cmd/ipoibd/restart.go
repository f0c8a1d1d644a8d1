package main

import (
	"github.com/urfave/cli/v2"

	"ipoibd/internal/daemon"
)

func init() { register(25, restartCommand) }

func restartCommand() *cli.Command {
	return &cli.Command{
		Name:      "restart",
		Usage:     "move a running daemon onto the installed binary",
		UsageText: "ipoibd restart [NAME] [--json]",
		Description: `Replaces the daemon, under load, with the binary that is now at the path that it
was started from. The process ID, the device and the settings in force stay.
The embedded adapter loses no packet, and a real one is away for a moment. If
the new binary cannot start, the old one goes on and the command says why.

Example:
  ipoibd restart ib0`,
		Flags:  []cli.Flag{netnsFlag(), jsonFlag(), &cli.BoolFlag{Name: daemon.TrialFlag, Hidden: true}},
		Action: restart,
	}
}

func restart(c *cli.Context) error {
	if c.Bool(daemon.TrialFlag) {
		return daemon.Trial(c.App.Reader, c.App.Writer)
	}
	client, err := findDaemon(c)
	if err != nil {
		return err
	}
	outcome, err := client.Restart(c.Context)
	if err != nil {
		return err
	}
	if c.Bool("json") {
		return printJSON(c, outcome)
	}
	say(c, "%s: restarted, from version %s to %s", client.Name, outcome.PreviousVersion, outcome.Version)
	notify(c, outcome.Notices...)
	return nil
}
