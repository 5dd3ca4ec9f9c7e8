"""Scalar maths on `Expr`, written once for every engine and vector width."""
