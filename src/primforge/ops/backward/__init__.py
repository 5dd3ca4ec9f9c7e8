"""The backward passes, each a plan over the stages that the forward ones use."""
