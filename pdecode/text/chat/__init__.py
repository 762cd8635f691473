"""From a conversation as its author wrote it to the text that the model reads.

`messages` reads the many ways in which clients write a message. `dialect` finds by probes what a chat template takes,
`repairs` rearranges what it does not, and `rendering` checks that nothing is left out.
"""
