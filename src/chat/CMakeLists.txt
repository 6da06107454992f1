lathe_module(chat lathe_text)
lathe_tests(chat lathe_chat)
lathe_probe(text_probe text/probe lathe_chat)
