package verbs

// Polling is a bit of Endpoint.Poll's ready mask, beyond those of the files. It
// says that the caller is not about to sleep, so the endpoint need not ask for an
// interrupt. One that does not ask keeps its Deadline in the past.
const Polling = 1 << 8
