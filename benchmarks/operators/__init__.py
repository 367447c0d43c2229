"""The speed sweep: each operator alone, at the sizes of real models, against eager."""
