def test_large_tensors_may_be_given_pythons_own_types(dry):
    seen = dry("""
        class Masked(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.register_buffer("mask", torch.ones((512, 512), dtype=bool))

        Masked().cuda()(torch.zeros(4, device="cuda")).sum().backward()
    """)
    assert seen.bytes_of("weight") == 512 * 512 + 4 * 20
