"""The aimed method: pairs of replays, aimed at the rare events on which ε rests. docs/claims.md has the proof."""
