"""Where a round's work runs: in this process (`local`), or in Ray actors (`ray`). Both follow `protocol.Backend`."""
