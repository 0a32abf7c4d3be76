"""Names the platform. vLLM asks before it can import any, so this is a file of its own."""


def platform() -> str:
    return "timed_platform.TimedPlatform"
