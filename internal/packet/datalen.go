package packet

// DataLen returns the length of an IP packet, or 0 if it is TCP without payload,
// such as a bare acknowledgement. The packet need not be valid.
func DataLen(ip []byte) int {
	const longestHeaders = 120 // IPv4 and TCP, both full of options
	if _, ok := statedLen(ip); ok && len(ip) <= longestHeaders {
		if l, ok := parse(ip); ok && l.wholeTCP(ip) && l.payload(ip) == len(ip) {
			return 0
		}
	}
	return len(ip)
}
