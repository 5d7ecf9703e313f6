"""An app that trains with Opacus, as the subject of a record-level audit."""
