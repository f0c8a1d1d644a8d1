// Package host is the contract between the loop and the host sides.
package host
