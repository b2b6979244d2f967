"""Our own small checkpoint in TabPFN's architecture, and its recipe. It shares no weights with Prior Labs'."""
