"""What each download must hash to. Other files are checked only for being whole."""

CHECKSUMS = {
    # As their publishers list them.
    "cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530",
    "CIFAR-10-C.tar": "md5:56bf5dcef84df0e2308c6dcbcbbd8499",
    # The SHA-256 of these files at the commit that `sentences.py` names.
    "stsb-en-test.csv": "11523b625219e94e9ca05d2816b5f02cac1614c5894fe657376fa0806378d053",
    "stsb-en-train.csv": "e1e84fec60bbb598735552f54a35f4949904a484750fd2cb11e2720e49f63da6",
    "stsb-es-test.csv": "2b6f60e63f19806436cdfd8fe314f91144f97e403d1d50f20ff9ffcb323d5b2f",
    "stsb-es-train.csv": "c0b1e809c1d5e51f95e90753656a371a5c92fff9f459ba01be20ce23f3ecc8b4",
    "stsb-pl-test.csv": "abea78b1b3c4a39017da96d5074f4d61c1b825590bfb65e50d64216a7c68de59",
    "stsb-pl-train.csv": "87a9c4443badde50c56e5fe4e198ee6bfd35c01cc82c487a9a97921c2a2e8415",
    "stsb-ru-test.csv": "87a92ee27b26e724c4e4923d744d8198f9eef49698be7b514734118a755c4fce",
    "stsb-ru-train.csv": "9b2fa623b9a0fa827151a47f4713c5ebc56313c069ff47855e393d505951aa30",
}
