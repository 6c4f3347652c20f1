"""The default teachers. Both are under the Apache-2.0 licence, and together they take 200 MB."""

teachers = ["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"]
