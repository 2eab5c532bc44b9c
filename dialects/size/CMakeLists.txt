shiplap_library()
