from perceptron_torch.cli import main

raise SystemExit(main())
