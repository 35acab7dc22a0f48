def test_fused_sgd_under_a_scaler_never_makes_its_weights_real(dry):
    seen = dry("""
        model = nn.Linear(1 << 15, 1 << 15).cuda()
        optimizer, scaler = torch.optim.SGD(model.parameters(), momentum=0.9, fused=True), torch.GradScaler()
        for step in range(10):
            scaler.scale(model(torch.zeros(1, 1 << 15, device="cuda")).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert seen.counts()["_fused_sgd_"] == 10
    assert seen.capture.process_bytes < 2 << 30
