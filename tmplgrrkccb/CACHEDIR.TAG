Signature: 8a477f597d28d172789f06886806bc55
# This is an aotc cache. The signature tells backup tools to skip it: https://bford.info/cachedir/
